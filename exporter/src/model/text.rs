//! Text that comes from outside: process, symbol and pod names, and people's typing.

/// Valid UTF-8 without control characters, from bytes that end at the first NUL. A character that
/// the kernel cut in half at the end is left out.
pub fn printable(bytes: &[u8]) -> String {
    let mut bytes = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    if let Some(last) = bytes.utf8_chunks().last()
        && str::from_utf8(last.invalid()).is_err_and(|error| error.error_len().is_none())
    {
        bytes = &bytes[..bytes.len() - last.invalid().len()];
    }
    let text = String::from_utf8_lossy(bytes);
    // The first two end a line, and XML has no way to write the others.
    let is_harmful =
        |c: char| c.is_control() || ['\u{2028}', '\u{2029}', '\u{fffe}', '\u{ffff}'].contains(&c);
    if text.contains(is_harmful) { text.replace(is_harmful, "\u{fffd}") } else { text.into_owned() }
}

/// The name of the error that the kernel returns as this negative number: `ENOENT` for -2.
pub fn error_name(result: i64) -> Option<&'static str> {
    syscalls::Errno::new(i32::try_from(result).ok().filter(|result| *result < 0)?.checked_neg()?).name()
}

/// Up to three of the `candidates` that `wanted` may be a slip for, the likeliest first.
pub fn near_names<S: AsRef<str>>(wanted: &str, candidates: impl IntoIterator<Item = S>) -> Vec<String> {
    let tolerance = (wanted.len() / 3).clamp(1, 3);
    let mut near: Vec<(usize, String)> = Vec::new();
    for candidate in candidates {
        let name = candidate.as_ref();
        let extra = name.len().abs_diff(wanted.len());
        let distance = if extra <= tolerance { strsim::osa_distance(wanted, name) } else { usize::MAX };
        let rank = if distance <= tolerance {
            distance
        } else if wanted.len() >= 4 && (name.contains(wanted) || name.eq_ignore_ascii_case(wanted)) {
            tolerance + 1 + extra
        } else {
            continue;
        };
        near.push((rank, name.to_owned()));
        near.sort();
        near.dedup();
        near.truncate(3);
    }
    near.into_iter().map(|(_, name)| name).collect()
}

/// `; did you mean a or b?` to end an error with, or nothing if no candidate is near.
pub fn did_you_mean<S: AsRef<str>>(wanted: &str, candidates: impl IntoIterator<Item = S>) -> String {
    match near_names(wanted, candidates).as_slice() {
        [] => String::new(),
        names => format!("; did you mean {}?", names.join(" or ")),
    }
}

/// Whether `name` is `pattern`, or starts with what comes before its final `*`.
pub fn matches(pattern: &str, name: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start))
}

/// Whether `name` matches any of the patterns that spaces divide.
pub fn is_among(patterns: &str, name: &str) -> bool {
    patterns.split(' ').any(|pattern| matches(pattern, name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cut_in_a_character_loses_only_that_character() {
        assert_eq!(printable(&"größe".as_bytes()[..3]), "gr");
        assert_eq!(printable(b"cat\0junk"), "cat");
    }

    #[test]
    fn escape_sequences_do_not_reach_a_terminal() {
        assert_eq!(printable(b"a\x1b[2J\nb\xff!"), "a\u{fffd}[2J\u{fffd}b\u{fffd}!");
    }

    #[test]
    fn a_slip_is_answered_with_the_near_name() {
        let names = ["net_tx_action", "net_rx_action", "vfs_read"];
        assert_eq!(near_names("net_rx_acton", names)[0], "net_rx_action");
        assert_eq!(did_you_mean("zzz", names), "");
    }
}
