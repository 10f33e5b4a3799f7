//! Failures whose status misleads, and whose cause Pyroscope gives only in words. Alloy passes those on,
//! with the status 500 for all of them.

const FINAL: [&str; 2] = [
    // A 1.x server has stored the stacks that came before the limit, and would store them again.
    "active series limit",
    // One service's quota, for which the others must not wait.
    "for usage group",
];
/// Its limits on rate and volume, and the stages of a restart. The same request will be taken later.
const PASSING: [&str; 7] = [
    "rate limit",
    "next reset at",
    "unavailable",
    "live replicas required",
    "empty ring",
    "context deadline exceeded",
    "context canceled",
];

pub fn is_passing(explanation: &str) -> bool {
    let explanation = explanation.to_lowercase();
    !is_final(&explanation) && PASSING.iter().any(|words| explanation.contains(words))
}

pub fn is_final(explanation: &str) -> bool {
    FINAL.iter().any(|words| explanation.contains(words))
}
