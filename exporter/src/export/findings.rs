//! A report of findings, for a terminal and as a page that needs no other file.

use std::fmt::Write;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::model::{
    Evidence, Finding, ProfileLink, Report,
    text::printable,
    time::{unix_seconds, utc_span},
};

/// A terminal gets this many of a stack's frames: the innermost of the program, and of the kernel.
const USER_FRAMES: usize = 8;
const KERNEL_FRAMES: usize = 6;

/// Each finding begins with who lost what, why, and the fix.
pub fn text(report: &Report) -> String {
    let mut lines = Vec::new();
    for finding in &report.findings {
        let headline = finding.summary.strip_suffix(&finding.why).unwrap_or(&finding.headline);
        lines.extend([headline.trim_end(), &finding.why, &finding.fix, ""].map(str::to_owned));
        lines.push(format!("  Cause: {}", finding.cause));
        for Evidence { text, stack, .. } in &finding.evidence {
            lines.push(format!("  - {text}"));
            lines.extend(abridged(stack).into_iter().map(|frame| format!("      {frame}")));
        }
        lines.push(String::new());
    }
    lines.extend(report.notes.iter().cloned());
    if !report.findings.is_empty() {
        lines.push(format!(
            "This report covers {} from {}.",
            report.node,
            utc_span(report.from, report.until)
        ));
    }
    // A bundle may come from anywhere.
    lines.iter().fold(String::new(), |mut text, line| {
        let _ = writeln!(text, "{}", printable(line.as_bytes()));
        text
    })
}

/// The leaf first, as a debugger shows it.
fn abridged(stack: &[String]) -> Vec<&str> {
    let (user, kernel) =
        stack.split_at(stack.iter().position(|frame| frame.ends_with("_[k]")).unwrap_or(stack.len()));
    let mut shown = Vec::new();
    for (frames, most) in [(kernel, KERNEL_FRAMES), (user, USER_FRAMES)] {
        shown.extend(
            frames.iter().rev().take(most).map(String::as_str).chain((frames.len() > most).then_some("...")),
        );
    }
    shown
}

/// The report as JSON.
pub fn json(report: &Report) -> String {
    serde_json::to_string_pretty(report).expect("a report is JSON") + "\n"
}

/// With `links`, the page leads to the flame graphs of the exporter that serves it.
pub fn html(report: &Report, links: bool) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:";
                title { "Packet loss on " (report.node) }
                link rel="icon" href="data:,";
                style { (PreEscaped(include_str!("findings.css"))) }
            }
            body {
                h1 { "Packet loss on " (report.node) }
                p.quiet {
                    (utc_span(report.from, report.until))
                    @if links { " · " a href="./" { "All incidents and profiles" } }
                }
                @for note in &report.notes { p.note { (note) } }
                @for finding in &report.findings { (article(finding, links)) }
            }
        }
    };
    page.into_string()
}

fn article(finding: &Finding, links: bool) -> Markup {
    html! {
        article {
            p.quiet { code.cause { (finding.cause) } " " (utc_span(finding.from, finding.until)) }
            h2 { (finding.headline) }
            p { (finding.why) }
            p.fix { (finding.fix) }
            ul {
                @for evidence in &finding.evidence {
                    li {
                        (evidence.text)
                        @if let Some(profile) = evidence.profile.as_ref().filter(|_| links) {
                            " " a href=(link(finding, profile)) { "Flame graph" }
                        }
                        @if !evidence.stack.is_empty() {
                            pre { @for frame in evidence.stack.iter().rev() { span.kernel[frame.ends_with("_[k]")] { (frame) } "\n" } }
                        }
                    }
                }
            }
        }
    }
}

fn link(finding: &Finding, ProfileLink { route, selector }: &ProfileLink) -> String {
    let range = format!("{}-{}", unix_seconds(finding.from), unix_seconds(finding.until));
    let pairs = [("type", route), ("range", &range), ("selector", selector)];
    format!("./#{}", form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish())
}
