//! Commands, flags, and the values that flags take.

use std::process::Command;

use pilotlight_tests::{checkout, pilotlight, run, run_pilotlight};

use crate::frozen::{self, Facts, assert_still_offered};

/// Gathers what the help of a command, and of those under it, says.
fn read_help(command: &[&str], facts: &mut Facts) {
    let help = run(pilotlight(command).arg("--help").env("COLUMNS", "1000")).success().stdout;
    let name = [&["pilotlight"], command].concat().join(" ");
    let (mut section, mut subject) = ("", String::new());
    for line in help.lines() {
        let text = line.trim_start();
        // An entry's description is indented further than any entry.
        let starts_entry = (1..=6).contains(&(line.len() - text.len())) && !text.is_empty();
        let head = text.split("  ").next().unwrap();
        if !line.is_empty() && text == line {
            section = line;
        } else if starts_entry && section == "Commands:" {
            if head != "help" {
                read_help(&[command, &[head]].concat(), facts);
            }
        } else if starts_entry {
            let (spellings, value) = head.split_once(" <").map_or((head, ""), |(flags, _)| (flags, " VALUE"));
            subject = format!("{name} {}", spellings.rsplit(", ").next().unwrap());
            facts.extend([format!("{subject}{value}"), format!("{name} {spellings}{value}")]);
            // An argument that has become optional can still be given.
            facts.insert(subject.replace('[', "<").replace(']', ">"));
        }
        // A default that is described in words is no value.
        let default = text.split_once("[default: ").and_then(|(_, rest)| rest.split_once(']'));
        if let Some((default, _)) = default.filter(|(default, _)| !default.contains(' ')) {
            facts.insert(format!("{subject} is {default} by default"));
        }
    }
    facts.insert(name);
}

#[test]
fn every_released_command_and_flag_exists_with_its_default() {
    let mut facts = Facts::new();
    read_help(&[], &mut facts);
    let plugin = run(Command::new(checkout().join("deploy/kubectl-pilotlight")).arg("--help"));
    let usage = plugin.stdout + &plugin.stderr;
    let flags = usage.split_whitespace().filter(|word| word.starts_with("--"));
    facts.extend(flags.map(|flag| format!("kubectl pilotlight {}", flag.trim_end_matches(['.', ',', ';']))));
    assert_still_offered("commands.txt", &facts);
}

/// Arguments are read from left to right, so a final `--help` is reached only if all were understood.
#[test]
fn every_released_value_of_a_flag_is_understood() {
    let parse = |line: &str| run_pilotlight(&line.split(' ').chain(["--help"]).collect::<Vec<_>>());
    parse("profile cpu -o no-such-format").exits_with(2);
    parse("completions no-such-shell").exits_with(2);
    for line in frozen::lines("arguments.txt") {
        parse(&line).success();
    }
}
