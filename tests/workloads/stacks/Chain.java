// Fills maps under a known call chain, and writes its perf map: java Chain MILLISECONDS.
// It runs for at least as long after that as before. It then prints "done", and waits for its input to end.
// build chain_java: javac -Xlint:all -Werror -d $OUT $SRC
import java.lang.management.ManagementFactory;
import java.util.TreeMap;
import javax.management.ObjectName;

public class Chain {
    static int inner(int round) {
        TreeMap<String, Integer> seen = new TreeMap<>();
        for (int i = 0; i < 2000; i++) {
            seen.put(Integer.toString(i * round), i);
        }
        return seen.size();
    }

    static long outer(long ms) {
        long total = 0;
        long end = ManagementFactory.getThreadMXBean().getCurrentThreadCpuTime() + ms * 1_000_000;
        for (int round = 1; ManagementFactory.getThreadMXBean().getCurrentThreadCpuTime() < end; round++) {
            total += inner(round);
        }
        return total;
    }

    public static void main(String[] arguments) throws Exception {
        long half = Long.parseLong(arguments[0]) / 2;
        outer(half);
        // What `jcmd PID Compiler.perfmap` does.
        ObjectName commands = new ObjectName("com.sun.management:type=DiagnosticCommand");
        ManagementFactory.getPlatformMBeanServer().invoke(commands, "compilerPerfmap", null, null);
        // A late map is noticed within a quarter of the time that it was missing, and a start can be slow.
        long missing = ManagementFactory.getRuntimeMXBean().getUptime();
        do {
            outer(half);
        } while (ManagementFactory.getRuntimeMXBean().getUptime() < 2 * missing);
        System.out.println("done");
        System.in.read();
    }
}
