//! The processes through which pilotlight's output goes. Each line would make them cause another.

use std::{fs, path::PathBuf};

use crate::{host::Host, model::text::printable};

const MAX_CONSUMERS: usize = 32;

/// Where a process writes to.
#[derive(PartialEq)]
enum Channel {
    Pipe(PathBuf),
    /// By its number.
    Terminal(String),
}

/// Those that read the pipe or the terminal of standard output, those that read theirs, and so on.
pub fn of_output(host: &Host) -> Vec<(u32, String)> {
    let (own, mut found, mut visited) = (std::process::id(), Vec::new(), 0);
    let mut writer = Some(own);
    while let Some(pid) = writer {
        if let Some(channel) = output_of(host, pid) {
            let new: Vec<_> = host
                .pids()
                .filter(|pid| *pid != own && !found.contains(pid) && reads(host, *pid, &channel))
                .collect();
            found.extend(new.into_iter().take(MAX_CONSUMERS - found.len()));
        }
        (writer, visited) = (found.get(visited).copied(), visited + 1);
    }
    let name =
        |pid| printable(fs::read(host.proc(format_args!("{pid}/comm"))).unwrap_or_default().trim_ascii_end());
    found.into_iter().map(|pid| (pid, name(pid))).collect()
}

fn output_of(host: &Host, pid: u32) -> Option<Channel> {
    let target = fs::read_link(host.proc(format_args!("{pid}/fd/1"))).ok()?;
    match target.to_str()? {
        pipe if pipe.starts_with("pipe:") => Some(Channel::Pipe(target)),
        path => Some(Channel::Terminal(path.strip_prefix("/dev/pts/")?.into())),
    }
}

fn reads(host: &Host, pid: u32, channel: &Channel) -> bool {
    let mut descriptors = fs::read_dir(host.proc(format_args!("{pid}/fd"))).into_iter().flatten().flatten();
    descriptors.any(|descriptor| {
        let Ok(target) = fs::read_link(descriptor.path()) else { return false };
        let field = |name: &str| {
            let about = fs::read_to_string(
                host.proc(format_args!("{pid}/fdinfo/{}", descriptor.file_name().display())),
            )
            .ok()?;
            about.lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
        };
        match channel {
            // The flags are in octal, and the last digit is the access mode.
            Channel::Pipe(pipe) => {
                *pipe == target && field("flags:").is_some_and(|flags| !flags.ends_with('1'))
            }
            Channel::Terminal(number) => {
                target.ends_with("ptmx") && field("tty-index:").as_ref() == Some(number)
            }
        }
    })
}
