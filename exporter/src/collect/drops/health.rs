//! How the collector runs here: its lines of `pilotlight check`, and its problems at `/status`.

use super::{Drops, accounting::Accounting, inquiry::Inquiry, ledger::own_reasons};
use crate::{
    config,
    model::{Health, Verdict, text::did_you_mean},
};

const SUBJECT: &str = "packet drops";
const COUNTERS: &str = "from the kernel's counters, with fewer reasons and no stacks";

/// Nothing while drops are disabled.
pub fn of(drops: &Drops) -> Vec<Health> {
    let Some(settings) = &drops.settings else { return Vec::new() };
    let error = drops.ledger_error.as_deref();
    let mut health = match &drops.accounting {
        Some(accounting) => {
            [of_counting(accounting, settings, error), of_settings(accounting, settings)].concat()
        }
        None => vec![Health::new(Verdict::Fails, SUBJECT, error.unwrap_or_default())],
    };
    if let Some(error) = drops.inquiry.as_ref().and_then(Inquiry::failure) {
        let detail = format!("explain cannot tell why a socket's reader falls behind: {error}");
        health.push(Health::new(Verdict::Limited, "evidence", detail));
    }
    if let Some(error) = &drops.net_rx_error {
        health.push(Health::new(Verdict::Fails, "NET_RX timing", error));
    } else if let Some(error) = drops.net_rx.busy_poll_error() {
        health.push(Health::new(Verdict::Limited, "NET_RX timing", format!("without busy polling: {error}")));
    } else if drops.net_rx.is_running() {
        health.push(Health::new(Verdict::Works, "NET_RX timing", "by the softirq tracepoints"));
    }
    health
}

fn source(accounting: &Accounting, settings: &config::drops::Drops, error: Option<&str>) -> Health {
    let (verdict, detail) = match (&accounting.tracer, error) {
        (Some(tracer), _) => {
            let reasons = tracer.reasons.len();
            (Verdict::Works, format!("by the kfree_skb tracepoint, with {reasons} reasons"))
        }
        (None, Some(error)) => (Verdict::Limited, format!("{COUNTERS}: cannot trace kfree_skb: {error}")),
        (None, None) if settings.reasons => {
            (Verdict::Limited, format!("{COUNTERS}: this kernel gives no drop reasons; Linux 5.17 does"))
        }
        (None, None) => (Verdict::Works, format!("{COUNTERS}, since drops.reasons is false")),
    };
    Health::new(verdict, SUBJECT, detail)
}

/// Where the counts come from, and what they lack. `error` is why drops are not traced.
pub fn of_counting(
    accounting: &Accounting,
    settings: &config::drops::Drops,
    error: Option<&str>,
) -> Vec<Health> {
    let mut health = vec![source(accounting, settings, error)];
    let mut limited = |subject: &str, detail| health.push(Health::new(Verdict::Limited, subject, detail));
    if let count @ 1.. = accounting.reader.closed_namespaces {
        let detail =
            format!("{count} network namespaces without a process cannot be read; that takes CAP_SYS_ADMIN");
        limited(SUBJECT, detail);
    }
    if accounting.reader.is_conntrack_closed {
        let detail = "this kernel gives its statistics only to CAP_NET_ADMIN, so a full table looks like a firewall's rule";
        limited("conntrack", detail.to_owned());
    }
    if let Err(error) = &accounting.reader.kernel.owners {
        limited("socket owners", format!("losses at sockets will name no process: {error:#}"));
    }
    health
}

/// What would leave the alerts without a denominator, or a setting without effect.
fn of_settings(accounting: &Accounting, settings: &config::drops::Drops) -> Vec<Health> {
    let mut health = Vec::new();
    let mut limited = |subject: &str, detail| health.push(Health::new(Verdict::Limited, subject, detail));
    if accounting.ledger.uplinks().is_empty() {
        let cause = if settings.uplinks.is_empty() {
            "there is no physical device or default route"
        } else {
            "no interface matches"
        };
        let detail = format!("{cause}, so the node's drop ratio has no denominator; name one from `ip link`");
        limited("drops.uplinks", detail);
    }
    if let Some(tracer) = &accounting.tracer {
        let known: Vec<_> = tracer.reasons.iter().cloned().chain(own_reasons().map(str::to_owned)).collect();
        for reason in settings.classes.keys().filter(|reason| !known.contains(reason)) {
            let near = did_you_mean(reason, &known);
            let detail = format!("this kernel has no reason {reason}, unless a module adds it{near}");
            limited("drops.classes", detail);
        }
    }
    health
}
