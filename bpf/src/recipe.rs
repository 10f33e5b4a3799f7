//! Recipes: the loads with which the programs copy the frames of a language runtime. See `c/recipe.h`.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    slice,
};

use anyhow::Result;
use libbpf_rs::{MapCore, MapFlags, MapHandle};

use crate::{
    Shared,
    arch::{FRAME_POINTER_REGISTER, PAGE_BYTES, USER_ADDRESS_BITS},
    raw_sample::{RuntimeFrames, Task, UserStack},
    shared::skel::types::{recipe, recipe_action, recipe_base, recipe_step, recipe_steps},
};

/// What is kept of one frame. Steps have as many words again to work with.
pub type Words = [u64; 8];

/// The word that holds the frame's address when its steps begin. All others are zero then.
pub const FRAME: u8 = 0;
/// The word that tells one function from all others. A value that is new to a process wakes the reader.
pub const IDENTITY: u8 = 1;
/// A word that is not kept, as are the five after it.
pub const SCRATCH: u8 = 8;
/// If the start sets it, frames lie below this address.
pub const LIMIT: u8 = 14;
/// The word in which the steps leave the next frame's address.
pub const NEXT: u8 = 15;

const MAX_FRAMES: usize = 1024;
const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;

/// One step, on the words of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Step {
    action: Action,
    to: u8,
    from: u8,
    operand: i16,
    when: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Action {
    Load { bytes: u8 },
    Add { times: u8 },
    And,
}

/// What a recipe starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Base {
    /// An address that holds in one process and its forks.
    Zero,
    ThreadPointer,
    CodeStart,
    FramePointer,
}

/// How to copy a runtime's frames. Each list has up to 16 steps.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Recipe {
    /// Their sum is the frame for `start`, which finds the innermost true one.
    pub base: Base,
    pub offset: u64,
    pub start: Vec<Step>,
    pub each: Vec<Step>,
}

impl Step {
    /// Loads the word at `from + offset`, or zero if it cannot be read or is not aligned. Several loads into
    /// one word are mixed into a hash.
    pub const fn load(to: u8, from: u8, offset: i16) -> Self {
        Self::load_bytes(8, to, from, offset)
    }

    /// The same for a narrower number.
    pub const fn load_bytes(bytes: u8, to: u8, from: u8, offset: i16) -> Self {
        Self { action: Action::Load { bytes }, to, from, operand: offset, when: FRAME }
    }

    /// `to += from * times + constant`.
    pub const fn add(to: u8, from: u8, times: u8, constant: i16) -> Self {
        Self { action: Action::Add { times }, to, from, operand: constant, when: FRAME }
    }

    /// `to = from & mask`, where the mask's sign is extended.
    pub const fn and(to: u8, from: u8, mask: i16) -> Self {
        Self { action: Action::And, to, from, operand: mask, when: FRAME }
    }

    /// The step, left out if that word is zero.
    pub const fn when(self, when: u8) -> Self {
        Self { when, ..self }
    }

    fn for_kernel(self) -> recipe_step {
        let (action, size) = match self.action {
            Action::Load { bytes } => (recipe_action::RECIPE_LOAD, bytes),
            Action::Add { times } => (recipe_action::RECIPE_ADD, times),
            Action::And => (recipe_action::RECIPE_AND, 0),
        };
        let Self { to, from, operand, when, .. } = self;
        recipe_step { operand, action: action.0 as u8, to, from, size, when: when.into() }
    }
}

/// Whether a word could be the address of another in a process.
pub fn may_be_pointer(address: u64) -> bool {
    address >= 16 * PAGE_BYTES as u64 && address >> USER_ADDRESS_BITS == 0 && address.is_multiple_of(8)
}

/// Runs steps as the programs do, and gives all words. `read` gives the number of so many bytes at an address.
pub fn run(steps: &[Step], kept: Words, read: impl Fn(u64, usize) -> Option<u64>) -> [u64; 16] {
    let mut words: [u64; 16] = bytemuck::cast([kept, Words::default()]);
    for step in steps {
        let (from, operand) = (words[usize::from(step.from)], i64::from(step.operand) as u64);
        let to = words[usize::from(step.to)];
        words[usize::from(step.to)] = match step.action {
            _ if words[usize::from(step.when)] == 0 => to,
            Action::Add { times } => to.wrapping_add(from.wrapping_mul(times.into())).wrapping_add(operand),
            Action::And => from & operand,
            Action::Load { bytes } => {
                let is_sound = |at: &u64| may_be_pointer(at & !7) && at.is_multiple_of(bytes.into());
                let value =
                    Some(from.wrapping_add(operand)).filter(is_sound).and_then(|at| read(at, bytes.into()));
                to.wrapping_mul(MIXER).wrapping_add(value.unwrap_or(0))
            }
        };
    }
    words
}

impl Recipe {
    /// Equal recipes have the same, and none has 0.
    pub fn id(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::default().hash_one(self) | 1
    }

    /// Copies the frames of a thread that is not running, as the programs would have.
    pub fn follow(
        &self,
        stack: &UserStack<'_>,
        read: impl Fn(u64, usize) -> Option<u64>,
    ) -> RuntimeFrames<'static> {
        let base = match self.base {
            Base::Zero => 0,
            Base::ThreadPointer => stack.task.thread_pointer,
            Base::CodeStart => stack.task.code_start,
            Base::FramePointer => stack.registers[FRAME_POINTER_REGISTER],
        };
        let (mut next, mut limit, mut frames) = (base.wrapping_add(self.offset), None, Vec::<Words>::new());
        while next != 0 && frames.len() < MAX_FRAMES {
            let steps = if frames.is_empty() { &self.start } else { &self.each };
            let words = run(steps, [next, 0, 0, 0, 0, 0, 0, 0], &read);
            let last = *limit.get_or_insert(words[usize::from(LIMIT)].wrapping_sub(1));
            next = Some(words[usize::from(NEXT)]).filter(|&at| at <= last && may_be_pointer(at)).unwrap_or(0);
            frames.extend(words.first_chunk());
        }
        RuntimeFrames { recipe: self.id(), words: frames.into(), is_cut: next != 0, is_pending: false }
    }

    fn for_kernel(&self) -> recipe {
        let steps = |given: &[Step]| {
            let mut steps = recipe_steps::default();
            steps.all[..given.len()].iter_mut().zip(given).for_each(|(slot, step)| *slot = step.for_kernel());
            steps
        };
        let base = match self.base {
            Base::Zero => recipe_base::BASE_ZERO,
            Base::ThreadPointer => recipe_base::BASE_THREAD_POINTER,
            Base::CodeStart => recipe_base::BASE_CODE_START,
            Base::FramePointer => recipe_base::BASE_FRAME_POINTER,
        };
        let (start, each) = (steps(&self.start), steps(&self.each));
        recipe { id: self.id(), base: base.0.into(), offset: self.offset, start, each }
    }
}

/// The recipes that the programs follow. When the map is full the oldest goes, and is put back if it is missed.
pub struct Recipes {
    map: MapHandle,
    keys: VecDeque<[u64; 2]>,
}

impl Recipes {
    /// The owner of the shared map.
    pub fn of(shared: &Shared) -> Result<Self> {
        Ok(Self { map: MapHandle::try_from(&shared.instance.maps.shared_recipes)?, keys: VecDeque::new() })
    }

    /// Gives a recipe to a process and its forks, or with `is_for_all` to every process of its executable
    /// that has none of its own.
    pub fn put(&mut self, task: &Task, is_for_all: bool, recipe: &Recipe) -> Result<()> {
        let key = [task.executable, if is_for_all { 0 } else { task.stack_start }];
        self.keys.retain(|known| *known != key);
        if self.keys.len() >= self.map.max_entries() as usize {
            self.keys.pop_front().map(|oldest| self.map.delete(bytemuck::bytes_of(&oldest))).transpose()?;
        }
        let value = recipe.for_kernel();
        // SAFETY: `recipe` is made of integers, with no padding.
        let bytes = unsafe { slice::from_raw_parts((&raw const value).cast(), size_of::<recipe>()) };
        self.map.update(bytemuck::bytes_of(&key), bytes, MapFlags::ANY)?;
        self.keys.push_back(key);
        Ok(())
    }

    /// Takes all recipes away.
    pub fn clear(&mut self) -> Result<()> {
        Ok(self.keys.drain(..).try_for_each(|key| self.map.delete(bytemuck::bytes_of(&key)))?)
    }
}
