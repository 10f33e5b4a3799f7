//! What the program reads from an event, in the layout of `events_filter.h`.

use bytemuck::{Pod, Zeroable};

use super::skel::types;

/// The most comparisons in a filter.
pub const MAX_TESTS: usize = 16;
/// The most keys that split a count.
pub const MAX_KEYS: usize = 4;
/// The room for one key: a number, or text that ends in a NUL.
pub const KEY_BYTES: usize = 48;
/// Where a test leads when the event has passed the filter.
pub const ACCEPT: u16 = 0xff;
/// Where a test leads when the event has failed it.
pub const REJECT: u16 = 0xfe;

/// Where a value comes from, and how it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    Unsigned,
    Signed,
    /// The CPU's number.
    Cpu,
    /// The running thread's id.
    Tid,
    /// The running task's cgroup id.
    Cgroup,
    /// An array in the record that is no text.
    Bytes,
    /// A pointer to that many bytes in the running process.
    UserBytes,
    /// The running thread's name.
    Comm,
    /// An array of characters in the record.
    Chars,
    /// Text elsewhere in the record, placed from the record's start.
    DataLoc,
    /// The same, placed from the field's end.
    RelLoc,
    /// A pointer to text in the kernel.
    KernelString,
    /// A pointer to text in the running process.
    UserString,
}

impl Storage {
    /// Whether the value is text.
    pub fn is_text(self) -> bool {
        self as u16 >= Self::Comm as u16
    }
}

/// One value of an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub storage: Storage,
    pub offset: u16,
    pub size: u32,
}

impl Field {
    /// A value that is not in the record.
    pub fn ambient(storage: Storage) -> Self {
        Self { storage, offset: 0, size: 8 }
    }
}

/// How a field is compared with a test's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Equal,
    Less,
    Greater,
    AnyBit,
    /// The value is the index of a [`Glob`].
    Glob,
}

/// One comparison, and where to go on: to a later test, [`ACCEPT`] or [`REJECT`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Test {
    pub field: Field,
    pub operation: Operation,
    pub value: u64,
    pub if_true: u16,
    pub if_false: u16,
}

/// The filter and the keys of one event.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    pub tests: Vec<Test>,
    pub keys: Vec<Field>,
}

/// An automaton whose state has bit n set if the text so far matches a pattern's first n items.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Glob {
    /// By byte: the items that accept it.
    pub advance: [u64; 256],
    /// The states at a `*`, which any byte leaves set.
    pub stay: u64,
    /// The state after the last item.
    pub accept: u64,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RawField(u16, u16, u32);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RawTest(RawField, u64, u32, u16, u16);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RawRule([RawTest; MAX_TESTS], [RawField; MAX_KEYS]);

const _: () = assert!(size_of::<RawRule>() == size_of::<types::rule>());
const _: () = assert!(size_of::<Glob>() == size_of::<types::glob>());

impl From<Field> for RawField {
    fn from(field: Field) -> Self {
        Self(field.storage as u16, field.offset, field.size)
    }
}

impl Rule {
    /// Whether anything is read from the event's record.
    pub(super) fn reads_record(&self) -> bool {
        let mut fields = self.tests.iter().map(|test| &test.field).chain(&self.keys);
        fields.any(|field| {
            !matches!(field.storage, Storage::Cpu | Storage::Tid | Storage::Cgroup | Storage::Comm)
        })
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let mut raw = RawRule::zeroed();
        for (slot, test) in raw.0.iter_mut().zip(&self.tests) {
            *slot =
                RawTest(test.field.into(), test.value, test.operation as u32, test.if_true, test.if_false);
        }
        for (slot, &key) in raw.1.iter_mut().zip(&self.keys) {
            *slot = key.into();
        }
        bytemuck::bytes_of(&raw).to_vec()
    }
}
