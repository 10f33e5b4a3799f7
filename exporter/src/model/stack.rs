use std::{
    hash::{Hash, Hasher},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::Language;

/// What a frame's code belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Module {
    /// A file's path as its process saw it, or a name in brackets: `[kernel]`, `[nfsd]`, `[jit]`.
    pub path: String,
    /// The GNU build ID in hexadecimal; empty if there is none.
    pub build_id: String,
    pub kind: ModuleKind,
}

/// The kinds of code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ModuleKind {
    Kernel,
    Native,
    Jit,
    /// The application's own functions, in an interpreter or a JIT.
    Runtime(Language),
    /// No code, but a remark such as `[truncated]`.
    Marker,
}

impl Module {
    /// Code that has no file, such as `[kernel]`.
    pub fn without_file(name: &str, kind: ModuleKind) -> Arc<Self> {
        Arc::new(Self { path: name.into(), build_id: String::new(), kind })
    }

    /// The last part of the path.
    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

/// A function, and the place in its source where that is known.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Line {
    pub function: Arc<str>,
    pub file: Option<Arc<str>>,
    /// 0 if unknown.
    pub line: u32,
}

impl Line {
    /// A function with no place.
    pub fn of(function: impl Into<Arc<str>>) -> Self {
        Self { function: function.into(), file: None, line: 0 }
    }
}

/// One machine-level frame. Equal frames share one allocation, so encoders may key by pointer.
#[derive(Clone, Debug)]
pub struct Frame {
    pub module: Arc<Module>,
    /// The offset in the module's file; 0 where there is no file.
    pub address: u64,
    /// False if `lines` holds only a placeholder such as `xz+0x41a0`.
    pub named: bool,
    /// The functions at this address, the innermost inlined one first. Never empty.
    pub lines: Box<[Line]>,
}

impl Frame {
    /// The root of a stack that could not be followed to its thread's start.
    pub const TRUNCATED: &str = "[truncated]";

    /// The module of the remarks that head a stack which belongs to no process.
    pub const HEADING: &str = "[heading]";

    /// Whether this is code of the kernel, a module or a BPF program.
    pub fn is_kernel(&self) -> bool {
        self.module.kind == ModuleKind::Kernel
    }

    /// The runtime that runs these functions, if one does.
    pub fn language(&self) -> Option<Language> {
        if let ModuleKind::Runtime(language) = self.module.kind { Some(language) } else { None }
    }
}

/// Frames, the leaf first. Two stacks are equal if they are made of the same shared frames.
#[derive(Clone, Debug)]
pub struct Stack(pub Arc<[Arc<Frame>]>);

impl Stack {
    /// The frames, the leaf first.
    pub fn frames(&self) -> &[Arc<Frame>] {
        &self.0
    }

    /// Every function, inlined ones included, the root first.
    pub fn functions_from_root(&self) -> impl DoubleEndedIterator<Item = (&Frame, &Line)> {
        self.0.iter().rev().flat_map(|frame| frame.lines.iter().rev().map(move |line| (&**frame, line)))
    }

    /// The frames of its first `functions` from the root, and `leaf` in place of any others.
    pub fn cut(&self, functions: usize, leaf: &Arc<Frame>) -> Self {
        let mut passed = 0;
        let kept = self.0.iter().rev().take_while(|frame| {
            passed += frame.lines.len();
            passed - frame.lines.len() < functions
        });
        let (cut, kept) = self.0.split_at(self.0.len() - kept.count());
        cut.first().map(|_| leaf).into_iter().chain(kept).cloned().collect()
    }

    /// Whether these are its first functions from the root.
    pub fn begins_with(&self, functions: &[String]) -> bool {
        let own = self.functions_from_root().map(|(_, line)| &*line.function);
        own.take(functions.len()).eq(functions)
    }
}

impl FromIterator<Arc<Frame>> for Stack {
    fn from_iter<I: IntoIterator<Item = Arc<Frame>>>(frames: I) -> Self {
        Self(frames.into_iter().collect())
    }
}

impl PartialEq for Stack {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0.iter().map(Arc::as_ptr).eq(other.0.iter().map(Arc::as_ptr))
    }
}

impl Eq for Stack {}

impl Hash for Stack {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.iter().for_each(|frame| Arc::as_ptr(frame).hash(state));
    }
}
