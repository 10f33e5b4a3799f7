//! Where a frame keeps its caller's registers. Registers go by their DWARF numbers.

/// Where a value comes from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    Lost,
    /// A register plus an offset.
    Register(u8, i64),
    /// The word at a register plus an offset, plus another offset.
    Loaded(u8, i64, i64),
    /// The frame address plus an offset.
    Frame(i64),
    /// The word at the frame address plus an offset.
    AtFrame(i64),
    /// The result of a DWARF expression.
    Computed(Box<[u8]>),
    /// The word at the result of a DWARF expression.
    AtComputed(Box<[u8]>),
}

/// One frame, at one instruction.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct FrameLayout<Restores = Box<[(u8, Value)]>> {
    /// The frame address: the caller's stack pointer, DWARF's CFA.
    pub frame: Value,
    /// The registers that differ in the caller, each with its value there.
    pub restores: Restores,
}
