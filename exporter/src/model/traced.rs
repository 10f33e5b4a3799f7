//! One event of a trace.

use std::sync::Arc;

/// An event, or a system call.
#[derive(Clone, Debug)]
pub struct Traced {
    /// By the monotonic clock; for a system call, when it began.
    pub time: u64,
    /// As `category:name`.
    pub event: Arc<str>,
    /// 0 in an interrupt.
    pub pid: u32,
    pub tid: u32,
    pub comm: String,
    pub cpu: u32,
    pub fields: Vec<(String, Shown)>,
    pub syscall: Option<&'static str>,
    /// `None` unless it is a system call that has returned.
    pub returned: Option<Returned>,
}

/// How a system call ended.
#[derive(Clone, Copy, Debug)]
pub struct Returned {
    pub result: i64,
    pub nanoseconds: u64,
}

/// The value of a field.
#[derive(Clone, Debug, PartialEq)]
pub enum Shown {
    Number(i128),
    Pointer(u64),
    /// A number that scripts want as it is, and how people write it.
    Spelled(i64, String),
    /// A member of an enum, a symbol or an address.
    Name(String),
    Text(String),
    List(Vec<u64>),
}
