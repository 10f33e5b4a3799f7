//! The default config on two busy cores, scraped, pushing and storing.

use std::{
    env,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use pilotlight_tests::{Exporter, pilotlight};

use crate::{
    Figures, rounds,
    samples::Mix,
    usage::{Usage, time_bpf_programs},
};

/// An OTLP endpoint that accepts everything, and counts the bytes.
pub struct Receiver {
    pub config: String,
    bytes: Arc<AtomicU64>,
}

impl Receiver {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
        let config = format!(
            "export: {{otlp: {{endpoint: 'http://{}'}}}}\n",
            listener.local_addr().expect("its address")
        );
        let bytes = Arc::new(AtomicU64::new(0));
        let counter = bytes.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let counter = counter.clone();
                thread::spawn(move || answer(&client, &counter));
            }
        });
        Self { config, bytes }
    }

    pub fn bytes(&self) -> f64 {
        self.bytes.load(Relaxed) as f64
    }
}

fn answer(mut client: &TcpStream, bytes: &AtomicU64) -> io::Result<()> {
    let mut requests = BufReader::new(client);
    while !requests.fill_buf()?.is_empty() {
        let head = (&mut requests).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let length = head.filter_map(|line| line.strip_prefix("content-length: ")?.parse::<u64>().ok()).sum();
        bytes.fetch_add(io::copy(&mut (&mut requests).take(length), &mut io::sink())?, Relaxed);
        client.write_all(
            b"HTTP/1.1 200 OK\r\ncontent-type: application/x-protobuf\r\ncontent-length: 0\r\n\r\n",
        )?;
    }
    Ok(())
}

/// The exporter's share of the machine in percent, the part of that in BPF, and its memory in MiB.
#[derive(Default)]
struct Footprint {
    share: Figures,
    in_bpf: Figures,
    memory: Figures,
}

pub fn with_runtimes() {
    run(&Mix::runtimes());
}

pub fn with_native_programs() {
    run(&Mix::native());
}

/// With `EARLIER` set to another build, the two run side by side on the same programs.
fn run(mix: &Mix) {
    let (_timing, receiver) = (time_bpf_programs(), Receiver::start());
    let (folder, began) = (tempfile::tempdir().expect("a folder"), Instant::now());
    // A release that has no data folder ignores the variable.
    let start = |command: &mut Command, name| {
        command.arg("serve").args(mix.flags("--pid")).env("STATE_DIRECTORY", folder.path().join(name));
        Exporter::launch(command, Some(&receiver.config))
    };
    let earlier = env::var_os("EARLIER").map(|binary| start(&mut Command::new(binary), "earlier"));
    let exporters: Vec<_> = [start(&mut pilotlight(&[]), "own")].into_iter().chain(earlier).collect();
    let scrape_twice = || {
        for exporter in exporters.iter().cycle().take(2 * exporters.len()) {
            thread::sleep(Duration::from_secs(15) / exporters.len() as u32);
            exporter.get_with("/metrics", &[("accept-encoding", "gzip")]).ok();
        }
    };
    scrape_twice();
    let cores = thread::available_parallelism().map_or(1, usize::from) as f64;
    let usages = || exporters.iter().map(|exporter| Usage::of(exporter.process.pid())).collect::<Vec<_>>();
    let mut footprints: Vec<_> = exporters.iter().map(|_| Footprint::default()).collect();
    for _ in 0..rounds(3) {
        let (before, start) = (usages(), Instant::now());
        scrape_twice();
        let machine = cores * start.elapsed().as_secs_f64();
        for ((after, before), footprint) in usages().into_iter().zip(before).zip(&mut footprints) {
            let usage = after.since(before);
            footprint.share.0.push(100.0 * usage.cpu() / machine);
            footprint.in_bpf.0.push(100.0 * usage.bpf / machine);
            footprint.memory.0.push(usage.resident + usage.maps);
        }
    }
    assert!(receiver.bytes() > 0.0, "nothing was pushed");
    for (name, Footprint { share, in_bpf, memory }) in ["this build", "earlier"].iter().zip(&footprints) {
        println!(
            "{name:10}  {share:.3} % of {cores} cores, in BPF {in_bpf:.3} %; RSS and maps {memory:.1} MiB"
        );
    }
    let written = exporters[0].metrics().value("pilotlight_storage_written_bytes_total", &[]);
    println!("written     {:.2} KiB/s", written / began.elapsed().as_secs_f64() / 1024.0);
    if let [own, earlier] = &footprints[..] {
        println!(
            "ratio       CPU {}, memory {}",
            own.share.over(&earlier.share),
            own.memory.over(&earlier.memory)
        );
    }
}
