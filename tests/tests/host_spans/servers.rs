//! Debian's nginx, OpenSSL and Postgres, in processes of this test's own.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use pilotlight_tests::{
    Folded, Process, Signal, copy_program, http, run, run_pilotlight, sh, start_one_shot, wait_until,
};
use serde_json::Value;

use crate::spans_anywhere::{at_least, series};

fn measure(flags: &[&str], work: impl FnOnce()) -> Value {
    let mut latency = start_one_shot(&[&["latency", "-o", "json", "--cpu-per-core", "off"], flags].concat());
    work();
    latency.stop(Signal::SIGINT).success().json()
}

fn nginx(folder: &Path, port: u16) -> Process {
    let at = folder.display();
    sh(&format!(
        "cd {at}; cp -L $(ldd /usr/sbin/nginx | grep -o '/[^ ]*libssl[^ ]*') .; openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=localhost 2>/dev/null"
    ));
    copy_program("/usr/sbin/nginx", folder.join("nginx"));
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {at};"))
        .concat();
    let server = format!(
        "listen 127.0.0.1:{port} ssl; ssl_certificate cert; ssl_certificate_key key; location /a {{ return 200; }} location / {{ return 404; }}"
    );
    let config = format!(
        "daemon off; master_process off; pid pid; events {{}} http {{ access_log log; {temporary} server {{ {server} }} }}"
    );
    fs::write(folder.join("nginx.conf"), config).unwrap();
    let mut command = Command::new(folder.join("nginx"));
    let nginx = Process::spawn(
        command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder).env("LD_LIBRARY_PATH", folder),
    );
    wait_until("nginx", || folder.join("pid").exists());
    nginx
}

#[test]
fn nginxs_requests_and_its_tls_handshakes_are_counted_exactly_and_timed_whole() {
    let (folder, port) = (tempfile::tempdir().unwrap(), http::free_address().port());
    let server = nginx(folder.path(), port);
    let (pid, mut served) = (server.pid().to_string(), 0);
    let mut requests = || {
        for path in ["a"; 12].into_iter().chain(["b"; 8]) {
            run(Command::new("curl").args([
                "-sk",
                "--noproxy",
                "*",
                &format!("https://127.0.0.1:{port}/{path}"),
            ]))
            .success();
        }
        served += 20;
        wait_until("the log", || {
            fs::read_to_string(folder.path().join("log")).unwrap().lines().count() == served
        });
    };
    let [program, library] =
        ["nginx", "libssl.so.3"].map(|name| folder.path().join(name).display().to_string());

    let handshakes =
        measure(&["SSL_do_handshake", "--binary", &library, "--by", "retval", "--pid", &pid], &mut requests);
    assert!(
        series(&handshakes).contains(&"retval=1: 20".into()) && handshakes["partial"] == 0,
        "{handshakes}"
    );
    // Each signs with a key of 2048 bits, which no processor does in 100 us. Up to the jump, a call takes a few.
    assert!(
        handshakes["sum_ns"].as_u64().unwrap() > 20 * 100_000 && handshakes["count"] == handshakes["calls"],
        "{handshakes}"
    );

    let span = ["--from", "ngx_http_process_request", "--to", "ngx_http_free_request", "--key", "arg0"];
    let spans = measure(&[&span[..], &["--binary", &program, "--pid", &pid]].concat(), &mut requests);
    assert!(spans["calls"] == 20 && spans["count"] == 20, "{spans}");
    let responses = measure(
        &["ngx_http_send_response", "--by", "arg1", "--binary", &program, "--pid", &pid],
        &mut requests,
    );
    assert_eq!(series(&responses), ["arg1=200: 12"]);
}

#[test]
fn a_running_clients_handshakes_are_timed_whole_though_a_library_makes_the_calls() {
    // With no peer, each returns before its caller could be learnt.
    let script = "import contextlib, ssl
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
sessions = [context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname='shop') for _ in range(20)]
input('ready\\n')
for session in sessions:
    with contextlib.suppress(ssl.SSLWantReadError): session.do_handshake()
input('done\\n')";
    let mut client = Process::spawn(Command::new("/usr/bin/python3").args(["-uc", script]));
    client.wait_for_stdout("ready");
    let pid = client.pid().to_string();
    let handshakes =
        measure(&["SSL_do_handshake", "--binary", "libssl.so.3", "--by", "retval", "--pid", &pid], || {
            client.send_line("");
            client.wait_for_stdout("done");
        });
    assert!(series(&handshakes) == ["retval=-1: 20"] && handshakes["partial"] == 0, "{handshakes}");
}

/// A server on a socket in a folder of its own.
struct Postgres {
    server: Process,
    programs: String,
    folder: tempfile::TempDir,
}

impl Postgres {
    fn start() -> Self {
        let programs = sh("ls -d /usr/lib/postgresql/*/bin | tail -n 1").trim().to_owned();
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o777)).unwrap();
        let unprivileged = |program: &str| {
            let mut command = Command::new("setpriv");
            command.args(["--reuid=nobody", "--regid=nogroup", "--clear-groups"]).current_dir(&folder);
            command.args([&format!("{programs}/{program}"), "-D", "data"]);
            command
        };
        run(unprivileged("initdb").args(["--no-sync", "-U", "test"])).success();
        let settings = ["-c", "listen_addresses=", "-c", "autovacuum=off", "-k"];
        let mut server = Process::spawn(unprivileged("postgres").args(settings).arg(folder.path()));
        server.wait_for_stderr("ready to accept connections");
        Self { server, programs, folder }
    }

    /// A client whose backend exists.
    fn connect(&self) -> Process {
        let mut psql = Command::new(format!("{}/psql", self.programs));
        let mut client =
            Process::spawn(psql.args(["-U", "test", "-At", "postgres", "-h"]).arg(self.folder.path()));
        client.send_line("select 'connected';");
        client.wait_for_stdout("connected");
        client
    }
}

#[test]
fn postgres_has_the_sites_that_readelf_lists_and_its_queries_are_counted_exactly() {
    let mut postgres = Postgres::start();
    let program = format!("{}/postgres", postgres.programs);
    let listed = run_pilotlight(&["latency", "--list", "--binary", &program, "-o", "json"]).success().json();
    let in_notes = sh(&format!("readelf -n {program}")).matches("Provider: postgresql").count();
    assert!(listed.as_array().unwrap().len() == in_notes && in_notes > 50, "{listed}");

    // The backend exists before the probe does, since a new process gets its breakpoints only a moment after it starts.
    let mut client = postgres.connect();
    let flags = [
        "--usdt",
        "postgresql:query__start",
        "--by",
        "arg0:string",
        "--binary",
        "postgres",
        "--pid",
        &postgres.server.pid().to_string(),
    ];
    let queries = measure(&flags, || {
        client.send_line(
            &["select 1;\n".repeat(40), "select pg_sleep(0.05);\n".repeat(3), "select 'all';".into()]
                .concat(),
        );
        client.wait_for_stdout("all");
    });
    assert_eq!(
        series(&queries),
        ["arg0=select 'all';: 1", "arg0=select 1;: 40", "arg0=select pg_sleep(0.05);: 3"]
    );
    assert!(at_least(&queries, 50) >= 3, "{queries}");
    postgres.server.stop(Signal::SIGINT);
}

#[test]
fn sessions_that_queue_on_a_lock_of_postgres_are_not_idle_and_count_each() {
    let mut postgres = Postgres::start();
    let mut holder = postgres.connect();
    holder.send_line(
        "create table stock as select 1 as units; begin; update stock set units = 2; select 'held';",
    );
    holder.wait_for_stdout("held");
    let mut waiters = [(); 3].map(|()| postgres.connect());
    waiters.iter_mut().for_each(|waiter| waiter.send_line("update stock set units = 3;"));
    wait_until("three to wait", || {
        holder.send_line("select 'waiting ' || count(*) from pg_locks where not granted;");
        holder.stdout().contains("waiting 3")
    });
    let pid = postgres.server.pid().to_string();
    let flags = ["profile", "offcpu", "--idle=false", "-t", "3", "-o", "folded", "--pid", &pid];
    let profile = Folded::parse(&run_pilotlight(&flags).success().stdout);
    assert!(profile.count(|stack| stack.has_chain(&["ProcSleep"])) >= 3 * 3_000_000_000, "{profile}");
    postgres.server.stop(Signal::SIGINT);
}
