//! Gives equal frames and equal stacks one allocation, which all windows share.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::{Frame, Line, Module, ModuleKind, Stack};

/// What the allocator, a reference count and a place in a table add to each value.
const OVERHEAD_BYTES: usize = 64;

/// Named frames are the same at every address of a line, which keeps the number of distinct stacks
/// low. The others keep their address, so that they can be named later.
type FrameKey = (Arc<Module>, Box<[Line]>, Option<u64>);

#[derive(Default)]
pub(super) struct Interner {
    frames: FxHashMap<FrameKey, Arc<Frame>>,
    texts: FxHashSet<Arc<str>>,
    stacks: FxHashSet<Stack>,
    bytes: usize,
}

impl Interner {
    /// A frame with names.
    pub fn named(&mut self, module: &Arc<Module>, address: u64, lines: Vec<Line>) -> Arc<Frame> {
        self.frame(Frame { module: module.clone(), address, named: true, lines: lines.into() })
    }

    /// A frame that has only a placeholder.
    pub fn unnamed(&mut self, module: &Arc<Module>, address: u64, placeholder: &str) -> Arc<Frame> {
        self.frame(Frame {
            module: module.clone(),
            address,
            named: false,
            lines: [Line::of(placeholder)].into(),
        })
    }

    /// A remark that stands in a frame's place.
    pub fn marker(&mut self, text: &str) -> Arc<Frame> {
        self.named(&pseudo_module("[pilotlight]", ModuleKind::Marker), 0, vec![Line::of(text)])
    }

    fn frame(&mut self, mut frame: Frame) -> Arc<Frame> {
        for line in &mut frame.lines {
            line.function = self.text(&line.function);
            line.file = line.file.as_ref().map(|file| self.text(file));
        }
        let key = (frame.module.clone(), frame.lines.clone(), (!frame.named).then_some(frame.address));
        let shared = self.frames.entry(key).or_insert_with(|| {
            self.bytes += frame_bytes(&frame);
            Arc::new(frame)
        });
        shared.clone()
    }

    fn text(&mut self, text: &Arc<str>) -> Arc<str> {
        self.texts.get(text).cloned().unwrap_or_else(|| {
            self.bytes += OVERHEAD_BYTES + text.len();
            self.texts.insert(text.clone());
            text.clone()
        })
    }

    /// The shared copy of a stack, if there is one.
    pub fn known(&self, stack: &Stack) -> Option<Stack> {
        self.stacks.get(stack).cloned()
    }

    /// The shared copy of a stack.
    pub fn stack(&mut self, stack: Stack) -> Stack {
        self.known(&stack).unwrap_or_else(|| {
            self.bytes += stack_bytes(&stack);
            self.stacks.insert(stack.clone());
            stack
        })
    }

    /// About the memory of all that is shared.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Frees what no window or cache refers to.
    pub fn sweep(&mut self) {
        let mut freed = 0;
        let mut keep = |used: bool, bytes: &dyn Fn() -> usize| {
            freed += if used { 0 } else { bytes() };
            used
        };
        self.stacks.retain(|stack| keep(Arc::strong_count(&stack.0) > 1, &|| stack_bytes(stack)));
        self.frames.retain(|_, frame| keep(Arc::strong_count(frame) > 1, &|| frame_bytes(frame)));
        self.texts.retain(|text| keep(Arc::strong_count(text) > 1, &|| OVERHEAD_BYTES + text.len()));
        self.bytes -= freed;
        self.stacks.shrink_to(2 * self.stacks.len());
        self.frames.shrink_to(2 * self.frames.len());
    }
}

/// A module that is no file.
pub(super) fn pseudo_module(name: &str, kind: ModuleKind) -> Arc<Module> {
    Arc::new(Module { path: name.into(), build_id: String::new(), kind })
}

fn stack_bytes(stack: &Stack) -> usize {
    OVERHEAD_BYTES + size_of_val(stack.frames())
}

fn frame_bytes(frame: &Frame) -> usize {
    2 * OVERHEAD_BYTES + size_of::<Frame>() + 2 * size_of_val(&*frame.lines)
}
