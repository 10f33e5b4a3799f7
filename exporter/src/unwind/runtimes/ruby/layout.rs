//! Where Ruby keeps things, by its `vm_core.h` and `internal/class.h`. What no version changes is named where it is used.

/// Offsets in one version.
pub struct Layout {
    /// The size of `rb_control_frame_t`.
    pub frame_bytes: i16,
    /// In `rb_iseq_constant_body`: `insns_info`, and `local_iseq`.
    pub line_table: i16,
    pub method: i16,
    /// In 3.1 the first line is a Ruby integer, and a short string has its length in its flags.
    pub is_3_1: bool,
    /// The flag of a singleton class.
    pub singleton: u64,
    pub class_names: ClassNames,
}

/// Where a class has its name, and a singleton class its object.
#[derive(Clone, Copy)]
pub enum ClassNames {
    /// As hidden instance variables, in a hash table.
    Table,
    /// Likewise, in an array that the class's shape describes.
    Shape,
    Fields {
        name: i16,
        attached: i16,
    },
}

pub const VERSIONS: [&str; 4] = ["3.1", "3.2", "3.3", "3.4"];
pub static LAYOUTS: [Layout; 4] = [V3_1, V3_2, V3_3, V3_4];

const V3_1: Layout = Layout {
    frame_bytes: 64,
    line_table: 120,
    method: 176,
    is_3_1: true,
    singleton: 1 << 12,
    class_names: ClassNames::Table,
};
const V3_2: Layout =
    Layout { line_table: 112, method: 168, is_3_1: false, class_names: ClassNames::Shape, ..V3_1 };
const V3_3: Layout =
    Layout { frame_bytes: 56, class_names: ClassNames::Fields { name: 152, attached: 128 }, ..V3_2 };
const V3_4: Layout = Layout { singleton: 1 << 13, ..V3_3 };
