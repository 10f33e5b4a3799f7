// Jetty, with a servlet that answers in JSON: Shop PORT.
import java.io.IOException;
import java.net.InetSocketAddress;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import javax.servlet.http.HttpServlet;
import javax.servlet.http.HttpServletRequest;
import javax.servlet.http.HttpServletResponse;
import org.eclipse.jetty.server.Server;
import org.eclipse.jetty.servlet.ServletContextHandler;
import org.eclipse.jetty.util.ajax.JSON;

public class Shop extends HttpServlet {
    private static final long serialVersionUID = 1;

    @Override
    protected void doGet(HttpServletRequest request, HttpServletResponse response) throws IOException {
        List<Object> rows = new ArrayList<>();
        for (int index = 0; index < 200; index++) {
            rows.add(Map.of("name", "book number " + index, "price", index / 3.0));
        }
        response.getWriter().write(JSON.toString(JSON.parse(JSON.toString(rows))));
    }

    public static void main(String[] arguments) throws Exception {
        Server server = new Server(new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[0])));
        new ServletContextHandler(server, "/").addServlet(Shop.class, "/");
        server.start();
    }
}
