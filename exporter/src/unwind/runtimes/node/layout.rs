//! Where V8 keeps things, by the `.tq` files and headers in its `src/objects/`. Pointers are not compressed in Node.

/// Offsets in one version. Those of an object's fields count from its tagged pointer, which is one past its start.
pub struct Layout {
    /// In `JSFunction`.
    pub shared: i16,
    /// In `SharedFunctionInfo`.
    pub name: i16,
    pub script: i16,
    pub literal_id: i16,
    /// In `BytecodeArray`.
    pub bytecode_positions: i16,
    pub bytecodes: u64,
    /// In `Code`.
    pub code_data: i16,
    pub code_positions: i16,
    pub code_flags: i16,
    pub code_size: i16,
    /// The `CodeKind` of Sparkplug's code. Those of the optimising compilers follow it.
    pub baseline: u32,
    /// The elements of `DeoptimizationData`: the literals, the compilation's number, the function, and the inlined calls.
    pub deoptimization: [u64; 4],
    pub scope: Scope,
    pub types: Types,
}

/// How a `ScopeInfo` is arranged.
#[derive(Clone, Copy)]
pub struct Scope {
    /// The `ScopeType` of a module, if that has a field before the variables.
    pub module: Option<u64>,
    /// Whether the flags are a plain number, and the position comes before the variables.
    pub is_new: bool,
}

/// Instance types. Any change of V8's classes renumbers them, so they also tell its versions apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Types {
    pub code: u16,
    pub instruction_stream: u16,
    pub scope_info: u16,
    pub shared_function: u16,
    pub bytecode_array: u16,
}

/// Node's, with V8 11.3, 12.4 and 13.6.
pub const VERSIONS: [&str; 3] = ["20", "22", "24"];
pub static LAYOUTS: [Layout; 3] = [V20, V22, V24];

const V20: Layout = Layout {
    shared: 23,
    name: 15,
    script: 31,
    literal_id: 51,
    bytecode_positions: 31,
    bytecodes: 53,
    code_data: 15,
    code_positions: 23,
    code_flags: 47,
    code_size: 55,
    baseline: 11,
    deoptimization: [2, 5, 6, 7],
    scope: Scope { module: None, is_new: false },
    types: Types {
        code: 245,
        instruction_stream: 252,
        scope_info: 261,
        shared_function: 262,
        bytecode_array: 191,
    },
};

const V22: Layout = Layout {
    shared: 31,
    bytecode_positions: 23,
    bytecodes: 63,
    code_data: 7,
    code_positions: 15,
    code_size: 51,
    baseline: 10,
    scope: Scope { module: Some(3), is_new: false },
    types: Types {
        code: 206,
        instruction_stream: 210,
        scope_info: 272,
        shared_function: 274,
        bytecode_array: 205,
    },
    ..V20
};

const V24: Layout = Layout {
    name: 23,
    script: 39,
    literal_id: 59,
    code_flags: 51,
    code_size: 55,
    deoptimization: [3, 6, 7, 8],
    scope: Scope { module: Some(5), is_new: true },
    types: Types {
        code: 187,
        instruction_stream: 192,
        scope_info: 280,
        shared_function: 282,
        bytecode_array: 186,
    },
    ..V22
};
