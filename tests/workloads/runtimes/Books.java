// build books_java: javac -Xlint:all -Werror --release 11 -d $OUT $SRC
// Usage: com.shop.Books SCENE SECONDS. The scenes are those of tests/tests/host_runtimes.
package com.shop;

import java.io.IOException;
import java.io.InputStream;
import java.lang.management.ManagementFactory;
import java.lang.management.ThreadMXBean;

public class Books {
    static final ThreadMXBean THREADS = ManagementFactory.getThreadMXBean();
    static double seconds;
    static long sink;

    static long tally(long count) {
        long total = sink; // in tally
        for (long entry = 0; entry < count; entry += 1 + (total >>> 62)) { // in tally
            total = (total * 31 + entry) & 0xffffffffffL; // in tally
        }
        return total; // in tally
    }

    static long audit(long count) {
        long total = sink;
        for (long entry = 0; entry < count; entry += 1 + (total >>> 62)) {
            total = (total * 31 + entry) & 0xffffffffffL;
        }
        return total;
    }

    static void post() {
        sink = tally(3000); // calls tally
        sink = audit(1000);
    }

    static double cpuSeconds() {
        return THREADS.getCurrentThreadCpuTime() / 1e9;
    }

    static void serve() {
        for (double end = cpuSeconds() + seconds; cpuSeconds() < end; ) {
            for (int round = 0; round < 1000; round++) {
                post(); // calls post
            }
        }
    }

    /** The virtual machine's own code calls this, when the class is first used. */
    static class Ledger {
        static {
            rank();
        }
    }

    static void rank() {
        for (double end = cpuSeconds() + seconds; cpuSeconds() < end; ) {
            sink = tally(1000000);
        }
    }

    static void callback() throws ClassNotFoundException {
        Class.forName("com.shop.Books$Ledger");
    }

    /** A class file keeps the last letter as two surrogates. */
    static void z\u00e4hle\ud840\udc00() {
        rank();
    }

    static void threads() throws InterruptedException {
        seconds /= 2;
        Thread[] workers = {new Thread(Books::serve), new Thread(Books::serve)};
        for (Thread worker : workers) {
            worker.start();
        }
        for (Thread worker : workers) {
            worker.join();
        }
    }

    /** Each job has a class of its own, which is compiled and then unloaded. */
    public static class Job_of_even implements Runnable {
        public void run() {
            long total = 0;
            for (long entry = 0; entry < 200000000; entry++) {
                total = (total * 31 + entry) & 0xffffffffffL;
            }
            System.setProperty("total", Long.toString(total));
        }
    }

    static class Loader extends ClassLoader {
        Runnable job(String lane) throws IOException, ReflectiveOperationException {
            try (InputStream file = Books.class.getResourceAsStream("Books$Job_of_even.class")) {
                byte[] code = new String(file.readAllBytes(), "ISO-8859-1").replace("even", lane).getBytes("ISO-8859-1");
                return (Runnable) defineClass(null, code, 0, code.length).getConstructor().newInstance();
            }
        }
    }

    static void even(Runnable job) {
        job.run();
    }

    static void odd(Runnable job) {
        job.run();
    }

    static void churn() throws IOException, ReflectiveOperationException {
        for (double end = cpuSeconds() + seconds; cpuSeconds() < end; ) {
            even(new Loader().job("even"));
            System.gc();
            odd(new Loader().job("odd_"));
            System.gc();
        }
    }

    static void rest(long milliseconds) throws InterruptedException {
        Thread.sleep(milliseconds);
    }

    static void waits(long times) throws InterruptedException {
        for (long left = times; left > 0; left--) {
            rest((long) (1000 * seconds / times));
        }
    }

    static void pause(String word) throws IOException {
        System.out.println(word);
        sink += System.in.read();
    }

    public static void main(String[] arguments) throws Exception {
        seconds = 0.5;
        serve();
        seconds = Double.parseDouble(arguments[1]);
        pause("ready");
        switch (arguments[0]) {
            case "chain": serve(); break;
            case "callback": callback(); break;
            case "threads": threads(); break;
            case "letters": z\u00e4hle\ud840\udc00(); break;
            case "churn": churn(); break;
            case "naps": waits((long) (seconds / 0.02)); break;
            default: waits(1);
        }
        pause("done");
    }
}
