//! The default config on two busy cores, scraped and pushing.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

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

pub fn run() {
    let (mix, _timing, receiver) = (Mix::start(), time_bpf_programs(), Receiver::start());
    let exporter = mix.exporter(&receiver.config);
    let scrape_for = |scrapes| {
        for _ in 0..scrapes {
            thread::sleep(Duration::from_secs(15));
            exporter.get_with("/metrics", &[("accept-encoding", "gzip")]).ok();
        }
    };
    scrape_for(2);
    let cores = thread::available_parallelism().map_or(1, usize::from) as f64;
    let [mut share, mut in_bpf, mut memory] = [(); 3].map(|()| Figures::default());
    for _ in 0..rounds(3) {
        let (before, start) = (Usage::of(exporter.process.pid()), Instant::now());
        scrape_for(2);
        let (usage, machine) =
            (Usage::of(exporter.process.pid()).since(before), cores * start.elapsed().as_secs_f64());
        share.0.push(100.0 * usage.cpu() / machine);
        in_bpf.0.push(100.0 * usage.bpf / machine);
        memory.0.push(usage.resident + usage.maps);
    }
    assert!(receiver.bytes() > 0.0, "nothing was pushed");
    println!("share of {cores} cores  {share:.3} %, aim 0.1; in BPF {in_bpf:.3} %");
    println!("RSS and maps      {memory:.1} MiB, aim 40");
}
