//! Where CPython keeps things, by the headers in its `Include/`. Debug and free-threaded builds differ.

/// Offsets in one version.
pub struct Layout {
    /// In `PyThreadState`.
    pub thread_id: i16,
    /// From there to the innermost frame; in 3.11 and 3.12 by way of a `_PyCFrame`.
    pub current_frame: &'static [i16],
    /// In a frame.
    pub previous: i16,
    pub code: i16,
    pub position: i16,
    pub entry: Entry,
    /// In `PyCodeObject`. Before 3.11 a function's name lacks its class.
    pub name: i16,
    pub file: i16,
    pub first_line: i16,
    pub line_table: i16,
    pub lines: Lines,
    pub mark: Mark,
    /// The size of `PyASCIIObject` and of `PyCompactUnicodeObject`, which the characters follow.
    pub text: [i16; 2],
}

/// What tells a code object from a later one at the same address.
#[derive(Clone, Copy)]
pub enum Mark {
    /// Its first line, the hash of the name at this offset, and its file.
    Source { short_name: i16 },
    /// `co_version`, which counts up.
    Version(i16),
}

/// How to tell the frame that a native call of the interpreter began with.
#[derive(Clone, Copy)]
pub enum Entry {
    /// Each frame has a call of its own.
    Every,
    /// It has this flag set. Each call has a `_PyCFrame` on the native stack, with this link to the one before.
    Flagged { flag: i16, previous: i16 },
    /// A frame with no function comes before it, on the native stack. That has an `owner` of at least 3.
    AfterShim { owner: i16 },
}

/// What a frame's position is, and the format of the table that has its line.
#[derive(Clone, Copy)]
pub enum Lines {
    /// The offset of a bytecode, and `co_lnotab`.
    Increments,
    /// The index of a bytecode, and the ranges of PEP 626.
    Ranges,
    /// A pointer into the code object, whose bytecodes start here; and the location table of PEP 657.
    Locations { bytecodes: u64 },
}

pub const VERSIONS: [&str; 6] = ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14"];
pub static LAYOUTS: [Layout; 6] = [V3_9, V3_10, V3_11, V3_12, V3_13, V3_14];

const V3_9: Layout = Layout {
    thread_id: 176,
    current_frame: &[24],
    previous: 24,
    code: 32,
    position: 104,
    entry: Entry::Every,
    name: 112,
    file: 104,
    first_line: 40,
    line_table: 120,
    lines: Lines::Increments,
    mark: Mark::Source { short_name: 112 },
    text: [48, 72],
};

const V3_10: Layout = Layout { position: 96, lines: Lines::Ranges, ..V3_9 };

const V3_11: Layout = Layout {
    thread_id: 152,
    current_frame: &[56, 8],
    previous: 48,
    code: 32,
    position: 56,
    entry: Entry::Flagged { flag: 68, previous: 16 },
    name: 128,
    file: 112,
    first_line: 72,
    line_table: 136,
    lines: Lines::Locations { bytecodes: 184 },
    mark: Mark::Source { short_name: 120 },
    text: [48, 72],
};

const V3_12: Layout = Layout {
    thread_id: 136,
    current_frame: &[56, 0],
    previous: 8,
    code: 0,
    entry: Entry::AfterShim { owner: 70 },
    first_line: 68,
    lines: Lines::Locations { bytecodes: 192 },
    mark: Mark::Version(92),
    text: [40, 56],
    ..V3_11
};

const V3_13: Layout =
    Layout { thread_id: 152, current_frame: &[72], lines: Lines::Locations { bytecodes: 200 }, ..V3_12 };

const V3_14: Layout =
    Layout { entry: Entry::AfterShim { owner: 74 }, lines: Lines::Locations { bytecodes: 208 }, ..V3_13 };
