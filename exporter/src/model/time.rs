//! Wall-clock times as formats count them and people read them. Times before 1970 become 0.

use std::time::{Duration, SystemTime};

use chrono::DateTime;

/// The time since the Unix epoch.
pub fn unix(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

/// Nanoseconds since the Unix epoch.
pub fn unix_nanos(time: SystemTime) -> u64 {
    unix(time).as_nanos() as u64
}

/// Milliseconds since the Unix epoch.
pub fn unix_millis(time: SystemTime) -> i64 {
    unix(time).as_millis() as i64
}

/// The inverse of [`unix_millis`].
pub fn from_unix_millis(millis: i64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(millis.max(0) as u64)
}

/// Seconds since the Unix epoch, to the millisecond.
pub fn unix_seconds(time: SystemTime) -> f64 {
    unix_millis(time) as f64 / 1e3
}

/// The time from `from` to `until`; zero if that comes first.
pub fn between(from: SystemTime, until: SystemTime) -> Duration {
    until.duration_since(from).unwrap_or_default()
}

/// A time in UTC, in a format of `strftime`.
pub fn utc(time: SystemTime, format: &str) -> String {
    DateTime::from_timestamp_millis(unix_millis(time)).unwrap_or_default().format(format).to_string()
}

/// Two times for people: `2027-01-02 03:12:10 to 03:12:40 UTC`.
pub fn utc_span(from: SystemTime, until: SystemTime) -> String {
    let is_one_day = utc(from, "%F") == utc(until, "%F");
    format!("{} to {} UTC", utc(from, "%F %T"), utc(until, if is_one_day { "%T" } else { "%F %T" }))
}

/// For `#[serde(with)]`: nanoseconds since the Unix epoch.
pub mod as_nanos {
    use serde::{Deserialize, Deserializer, Serializer};

    use super::{Duration, SystemTime, unix_nanos};

    pub fn serialize<S: Serializer>(time: &SystemTime, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_u64(unix_nanos(*time))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<SystemTime, D::Error> {
        Ok(SystemTime::UNIX_EPOCH + Duration::from_nanos(u64::deserialize(from)?))
    }
}

/// For `#[serde(with)]`: seconds since the Unix epoch, to the millisecond.
pub mod as_seconds {
    use serde::{Deserialize, Deserializer, Serializer};

    use super::{SystemTime, from_unix_millis, unix_seconds};

    pub fn serialize<S: Serializer>(time: &SystemTime, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_f64(unix_seconds(*time))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<SystemTime, D::Error> {
        Ok(from_unix_millis((f64::deserialize(from)?.min(1e10) * 1e3).round() as i64))
    }
}
