//! V8's generated code: which function's holds an address, and what was inlined there.

use std::{collections::BTreeMap, rc::Rc, sync::Arc};

use rustc_hash::FxHashMap;

use super::{
    functions::{Function, Functions},
    heap::{Heap, is_object},
    layout::Layout,
    positions::{Position, position_at},
};
use crate::{
    model::{Frame, SECOND},
    unwind::runtimes::{
        Sample,
        proof::Proof,
        target::{Offset, number},
    },
};

/// In `Code`.
const INSTRUCTION_STREAM: i16 = 31;
const INSTRUCTION_START: i16 = 39;
const PAGE_BYTES: u64 = 4096;
/// Code is searched this far back for its header.
const MAX_PAGES: u64 = 64;
const MAX_INLINED_CALLS: usize = 1024;
const MAX_DEPTH: usize = 32;
/// A page in which no code was found is left alone for this long.
const BARREN_FOR: u64 = 5 * SECOND;

/// The code that was read, by its first address.
#[derive(Default)]
pub struct CodeSpace {
    known: BTreeMap<u64, Code>,
    barren: FxHashMap<u64, u64>,
}

struct Code {
    end: u64,
    optimized: Option<Optimized>,
    proof: Proof,
}

/// What TurboFan or Maglev has made of a function.
pub struct Optimized {
    pub function: Rc<Function>,
    /// Whether a sample has had a frame of the function in it. Until then it may be younger than the sample at hand.
    pub has_run: bool,
    start: u64,
    positions: Box<[u8]>,
    /// Where each inlined function is called. One that is built in is `None`.
    calls: Box<[(Position, Option<Rc<Function>>)]>,
    /// By the address of a call, and by position.
    at_calls: FxHashMap<u64, Arc<Frame>>,
    frames: FxHashMap<Option<Position>, Arc<Frame>>,
}

impl CodeSpace {
    /// The optimised code that holds an address.
    pub fn optimized(
        &mut self,
        sample: &Sample<'_>,
        layout: &Layout,
        functions: &mut Functions,
        address: u64,
    ) -> Option<&mut Optimized> {
        let known = self
            .known
            .range(..=address)
            .next_back()
            .filter(|(_, code)| address < code.end && code.proof.is_assumed(sample));
        let start = match known {
            Some((&start, _)) => start,
            None if self.barren.get(&(address / PAGE_BYTES)).is_some_and(|&until| sample.now < until) => {
                return None;
            }
            None => {
                let Some(stream) = find_stream(sample, layout, address) else {
                    sample.keep(0);
                    self.barren.insert(address / PAGE_BYTES, sample.now + BARREN_FOR);
                    return None;
                };
                let (start, code) = Code::read(sample, layout, functions, stream)
                    .filter(|(start, code)| (*start..code.end).contains(&address))?;
                let former = self.known.range(..code.end).rev().take_while(|(_, former)| former.end > start);
                for former in former.map(|(&former, _)| former).collect::<Vec<_>>() {
                    self.known.remove(&former);
                }
                self.known.insert(start, code);
                start
            }
        };
        self.known.get_mut(&start)?.optimized.as_mut()
    }
}

/// The nearest `InstructionStream` before an address. It starts with its map and its `Code`, which points back.
fn find_stream(sample: &Sample<'_>, layout: &Layout, address: u64) -> Option<u64> {
    let (heap, mut end, mut later) = (Heap(sample.target), address & !7, 0);
    for _ in 0..MAX_PAGES {
        let start = end.checked_sub(8)? / PAGE_BYTES * PAGE_BYTES;
        let words = sample.target.words(start, (end - start) as usize / 8)?;
        for (index, &word) in words.iter().enumerate().rev() {
            let stream = start + 8 * index as u64 + 1;
            let is_header = || heap.type_of(stream) == Some(layout.types.instruction_stream);
            if is_object(word)
                && is_object(later)
                && is_header()
                && heap.0.word(later, INSTRUCTION_STREAM) == Some(stream)
            {
                return Some(stream);
            }
            later = word;
        }
        end = start;
    }
    None
}

impl Code {
    fn read(
        sample: &Sample<'_>,
        layout: &Layout,
        functions: &mut Functions,
        stream: u64,
    ) -> Option<(u64, Self)> {
        let (heap, target) = (Heap(sample.target), sample.target);
        let code = heap.field(stream, 7, layout.types.code)?;
        let start = target.word(code, INSTRUCTION_START)?;
        let end = start.checked_add(target.u32(code, layout.code_size)?.into())?;
        let (mut facts, mut optimized) =
            (vec![(7.added_to(stream), 8), (layout.code_flags.added_to(code), 12)], None);
        if target.u32(code, layout.code_flags)? & 15 > layout.baseline {
            let data = target.word(code, layout.code_data)?;
            facts.push((layout.code_data.added_to(code), 8));
            facts.push((heap.element_at(data, layout.deoptimization[1])?, 8));
            optimized = Some(Optimized::read(sample, layout, functions, code, start)?);
        }
        sample.keep(size_of::<Self>());
        Some((start, Self { end, optimized, proof: Proof::of(sample, &facts)? }))
    }
}

impl Optimized {
    fn read(
        sample: &Sample<'_>,
        layout: &Layout,
        functions: &mut Functions,
        code: u64,
        start: u64,
    ) -> Option<Self> {
        let (heap, target) = (Heap(sample.target), sample.target);
        let data = target.word(code, layout.code_data)?;
        let [literals, _, shared, calls] = layout.deoptimization.map(|index| heap.element(data, index));
        // It may be wrapped in an object that has nothing else.
        let function =
            functions.at(sample, shared?).or_else(|| functions.at(sample, target.word(shared?, 7)?))??;
        let call = |call: &[u8]| {
            let inlined = match u64::try_from(number(&call[8..12]) as i32) {
                Ok(literal) => functions.at(sample, heap.element(literals?, literal)?)?,
                Err(_) => Some(function.clone()),
            };
            Some((Position(number(&call[..8])), inlined))
        };
        let calls: Box<[_]> =
            heap.bytes(calls?)?.chunks_exact(16).take(MAX_INLINED_CALLS).map(call).collect::<Option<_>>()?;
        let positions: Box<[u8]> = heap.bytes(target.word(code, layout.code_positions)?)?.into();
        sample.keep(positions.len() + size_of_val(&*calls));
        Some(Self {
            function,
            has_run: false,
            start,
            positions,
            calls,
            at_calls: FxHashMap::default(),
            frames: FxHashMap::default(),
        })
    }

    /// The functions that are running at an address. Calls recur exactly.
    pub fn frame(&mut self, sample: &Sample<'_>, address: u64, is_call: bool) -> Arc<Frame> {
        if let Some(frame) = self.at_calls.get(&address) {
            return frame.clone();
        }
        let frame = self.frames.entry(position_at(&self.positions, address - self.start)).or_insert_with_key(
            |&innermost| {
                let (mut lines, mut position) = (Vec::new(), innermost);
                while let Some((call, function)) =
                    position.and_then(Position::inlined).and_then(|index| self.calls.get(index))
                {
                    lines.extend(
                        function.as_ref().map(|function| function.line(position.and_then(Position::offset))),
                    );
                    // V8 lists a call before those that are inlined in it.
                    position = Some(*call).filter(|call| {
                        call.inlined() < position.and_then(Position::inlined) && lines.len() < MAX_DEPTH
                    });
                }
                lines.push(self.function.line(position.and_then(Position::offset)));
                sample.frame(lines)
            },
        );
        if is_call {
            sample.keep(0);
            self.at_calls.insert(address, frame.clone());
        }
        frame.clone()
    }
}
