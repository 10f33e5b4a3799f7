//! Figures for people.

/// `12,025`.
pub fn number(value: u64) -> String {
    let digits = value.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// `1 packet`, `12,025 packets`.
pub fn counted(value: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(value), if value == 1 { "" } else { "s" })
}

/// `97%`.
pub fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

/// At most three digits, without zeros at the end.
pub fn rounded(value: f64) -> String {
    let decimals = if value >= 100.0 {
        0
    } else if value >= 10.0 {
        1
    } else if value >= 0.1 {
        2
    } else {
        3
    };
    let scale = 10f64.powi(decimals);
    ((value * scale).round() / scale).to_string()
}

fn scaled(value: u64, step: f64, units: &[&str]) -> String {
    let power = (1..units.len()).take_while(|&power| value as f64 >= step.powi(power as i32)).count();
    format!("{} {}", rounded(value as f64 / step.powi(power as i32)), units[power])
}

/// `4.02 s`.
pub fn duration(nanoseconds: u64) -> String {
    scaled(nanoseconds, 1000.0, &["ns", "µs", "ms", "s"])
}

/// `208 KiB`.
pub fn bytes(value: u64) -> String {
    scaled(value, 1024.0, &["bytes", "KiB", "MiB", "GiB"])
}

/// `10 Mbit/s`.
pub fn bit_rate(bytes_per_second: u64) -> String {
    scaled(bytes_per_second.saturating_mul(8), 1000.0, &["bit/s", "kbit/s", "Mbit/s", "Gbit/s"])
}

/// `a, b and c`.
pub fn list(items: impl IntoIterator<Item = String>) -> String {
    let mut items: Vec<_> = items.into_iter().collect();
    let last = items.pop().unwrap_or_default();
    if items.is_empty() { last } else { format!("{} and {last}", items.join(", ")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_read_as_people_write_them() {
        assert_eq!([0, 999, 12_025, 1_000_000].map(number), ["0", "999", "12,025", "1,000,000"]);
        assert_eq!(
            [bytes(212_992), bytes(4608), duration(4_020_000_000), bit_rate(125_000)],
            ["208 KiB", "4.5 KiB", "4.02 s", "1 Mbit/s"]
        );
        assert_eq!([rounded(0.1), rounded(0.025), rounded(2.0)], ["0.1", "0.025", "2"]);
        assert_eq!(list(["a", "b", "c"].map(String::from)), "a, b and c");
    }
}
