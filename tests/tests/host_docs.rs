//! The manual against the program. `host_config` validates its example configs.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    net::UdpSocket,
    path::{Path, PathBuf},
    process::Command,
};

use pilotlight_tests::{
    Cgroup, Exporter, Process, checkout, eventually, http::free_address, private_workload, run_pilotlight,
};

fn pages() -> Vec<(PathBuf, String)> {
    let docs = fs::read_dir(checkout().join("docs")).unwrap().map(|file| file.unwrap().path());
    let pages =
        docs.chain([checkout().join("README.md")]).filter(|path| path.extension() == Some("md".as_ref()));
    pages.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

fn quoted(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

#[test]
fn the_metrics_page_matches_a_live_scrape() {
    let (unit, program) = (Cgroup::create(), private_workload("shop_probes"));
    let member = Process::spawn(Command::new(&program).arg("wait"));
    unit.add(member.pid());
    let folder = tempfile::tempdir().unwrap();
    let exporter = Exporter::start(&format!(
        "targets: {{pids: [{}]}}\nprobes: [{{function: find_user, binary: {program:?}}}]\nevents: [{{match: sched_switch}}]\nexport: {{pyroscope: {{url: 'http://{}'}}}}\nstorage: {{dir: {:?}}}",
        std::process::id(),
        free_address(),
        folder.path()
    ));
    let unread = UdpSocket::bind("127.0.0.1:0").unwrap();
    let metrics = eventually("a loss and an event", || {
        (0..100).for_each(|_| drop(unread.send_to(&[0; 8000], unread.local_addr().unwrap())));
        let metrics = exporter.metrics();
        ["pilotlight_events_total", "pilotlight_socket_drops_total"]
            .iter()
            .all(|name| metrics.sum(name, &[]) > 0.0)
            .then_some(metrics)
    });
    let page = fs::read_to_string(checkout().join("docs/metrics.md")).unwrap();
    let rows: Vec<Vec<&str>> = page
        .lines()
        .filter(|line| line.starts_with("| `pilotlight_"))
        .map(|line| line.split('|').map(str::trim).collect())
        .collect();
    let documented: BTreeMap<_, _> =
        rows.iter().map(|cells| (cells[1].trim_matches('`'), cells[2])).collect();
    let types = metrics.text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
    assert_eq!(documented, types.filter(|(name, _)| !name.starts_with("process_")).collect());

    for cells in &rows {
        let listed: BTreeSet<_> = quoted(cells[3]).chain(["overflow"]).collect();
        let name =
            format!("{}{}", cells[1].trim_matches('`'), if cells[2] == "histogram" { "_sum" } else { "" });
        for sample in metrics.matching(&name, &[]) {
            assert!(sample.labels.keys().all(|label| listed.contains(label.as_str())), "{sample:?}");
        }
    }
    let manual: String = pages().into_iter().map(|(_, text)| text).collect();
    for loss in metrics.matching("pilotlight_lost_total", &[]) {
        assert!(quoted(&page).any(|word| word == loss.label("source")), "{loss:?}");
        assert!(manual.contains(loss.label("reason")), "{loss:?}");
    }
}

/// The anchors that GitHub gives a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap().to_lowercase();
    let headings =
        text.lines().filter_map(|line| line.strip_prefix('#')?.trim_start_matches('#').strip_prefix(' '));
    let is_kept = |letter: &char| letter.is_alphanumeric() || " -_".contains(*letter);
    headings.map(|heading| heading.chars().filter(is_kept).collect::<String>().replace(' ', "-")).collect()
}

#[test]
fn every_link_leads_somewhere_and_the_readme_lists_every_page() {
    let readme = fs::read_to_string(checkout().join("README.md")).unwrap();
    for (page, text) in pages() {
        let name = page.strip_prefix(checkout()).unwrap().display().to_string();
        assert!(name == "README.md" || readme.contains(&format!("({name})")), "{name}");
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.starts_with("http")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            assert!(target.exists(), "{name}: {link}");
            assert!(anchor.is_empty() || anchors(&target).iter().any(|own| own == anchor), "{name}: {link}");
        }
    }
}

#[test]
fn every_flag_is_in_the_manual() {
    let manual: String = pages().into_iter().map(|(_, text)| text).collect();
    for command in [
        "serve",
        "check",
        "explain",
        "view",
        "drops",
        "profile cpu",
        "profile offcpu",
        "tasks",
        "latency",
        "lines",
        "events",
        "trace",
    ] {
        let arguments: Vec<_> = command.split(' ').chain(["--help"]).collect();
        let help = run_pilotlight(&arguments).success().stdout;
        let flags = help.lines().filter(|line| line.trim_start().starts_with('-')).map(|line| {
            line.split([' ', ',', '['])
                .filter(|word| !word.is_empty())
                .take_while(|word| word.starts_with('-'))
                .collect::<Vec<_>>()
        });
        for spellings in flags.filter(|spellings| !spellings.contains(&"--help") && spellings != &["-"]) {
            assert!(spellings.iter().any(|flag| manual.contains(flag)), "{command} {spellings:?}");
        }
    }
}
