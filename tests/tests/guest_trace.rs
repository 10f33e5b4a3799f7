//! `pilotlight trace`, decoded fields and the presets of events in the guests, with what only a guest may do.

mod trace_anywhere;

use std::process::Command;

use pilotlight_tests::{assert_in_guest, pilotlight_binary, run};

#[test]
fn the_pipeline_and_the_terminal_that_carry_the_output_are_not_in_it() {
    assert_in_guest();
    let trace = format!("{} trace read,write -t 2 -o json", pilotlight_binary().display());
    // The only other writes are those of the shell in the background.
    let noise = "(for i in 1 2 3 4 5 6 7 8; do sleep 0.5; echo x >/dev/null; done) &";
    let piped = format!("{noise} {trace} | cat | tr -d '\\r' >/tmp/piped; cat /tmp/piped");
    let on_terminal = format!("{noise} script -qec '{trace}' /dev/null >/tmp/shown; cat /tmp/shown");
    for script in [piped, on_terminal] {
        let output = run(Command::new("sh").args(["-c", &script])).success().stdout;
        assert!(output.contains(r#""comm":"sh""#), "{output}");
        for carrier in ["pilotlight", "tr", "script"] {
            assert!(!output.contains(&format!(r#""comm":"{carrier}""#)), "{output}");
        }
    }
}
