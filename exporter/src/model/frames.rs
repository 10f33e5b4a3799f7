//! Gives equal frames one allocation, which all windows share.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Frame, Line, Module, ModuleKind};

/// What the allocator, a reference count and a place in a table add to each value.
const OVERHEAD_BYTES: usize = 64;

/// Named frames are the same at every address of a line, which keeps the number of distinct stacks
/// low. The others keep their address, so that they can be named later.
type Key = (Arc<Module>, Box<[Line]>, Option<u64>);

/// The frames in use.
#[derive(Default)]
pub struct Frames(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    frames: FxHashMap<Key, Arc<Frame>>,
    texts: FxHashSet<Arc<str>>,
    bytes: usize,
}

impl Frames {
    /// A frame with names.
    pub fn named(&self, module: &Arc<Module>, address: u64, lines: Vec<Line>) -> Arc<Frame> {
        self.0.lock().frame(Frame { module: module.clone(), address, named: true, lines: lines.into() })
    }

    /// A frame that has only a placeholder.
    pub fn unnamed(&self, module: &Arc<Module>, address: u64, placeholder: &str) -> Arc<Frame> {
        let lines = [Line::of(placeholder)].into();
        self.0.lock().frame(Frame { module: module.clone(), address, named: false, lines })
    }

    /// A remark that stands in a frame's place.
    pub fn marker(&self, text: &str) -> Arc<Frame> {
        self.named(&Module::without_file("[pilotlight]", ModuleKind::Marker), 0, vec![Line::of(text)])
    }

    /// A remark that stands at a stack's root, where others have the name of their process.
    pub fn heading(&self, text: &str) -> Arc<Frame> {
        self.named(&Module::without_file(Frame::HEADING, ModuleKind::Marker), 0, vec![Line::of(text)])
    }

    /// About the memory of all frames.
    pub fn bytes(&self) -> usize {
        self.0.lock().bytes
    }

    /// Frees the frames that no stack or cache refers to.
    pub fn sweep(&self) {
        let Tables { frames, texts, bytes } = &mut *self.0.lock();
        let unused = frames.extract_if(|_, frame| Arc::strong_count(frame) == 1);
        *bytes -= unused.map(|(_, frame)| frame_bytes(&frame)).sum::<usize>();
        let unused = texts.extract_if(|text| Arc::strong_count(text) == 1);
        *bytes -= unused.map(|text| OVERHEAD_BYTES + text.len()).sum::<usize>();
        frames.shrink_to(2 * frames.len());
    }
}

impl Tables {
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
}

fn frame_bytes(frame: &Frame) -> usize {
    2 * OVERHEAD_BYTES + size_of::<Frame>() + 2 * size_of_val(&*frame.lines)
}
