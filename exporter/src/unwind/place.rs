//! What the native walk and a runtime tell each other about a frame.

use std::sync::Arc;

use pilotlight_bpf::raw_sample::UserStack;

use crate::{
    arch::{FP, IP, SP},
    binary::unwind::Registers,
    host::{
        files::{MappedFile, Owner},
        processes::{Mapping, Process},
    },
    model::Frame,
    symbols::Address,
};

/// A stack, and whose it is.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub stack: &'a UserStack<'a>,
    pub process: &'a Process,
    pub owner: Owner,
    pub now: u64,
}

/// A frame that has no unwind data.
pub struct Place {
    pub registers: Registers,
    /// Whether it was interrupted, and so may be at any instruction; else it is in a call.
    pub is_innermost: bool,
    pub code: CodeIn,
}

/// Where a frame's code lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CodeIn {
    File,
    PrivateMemory,
    SharedMemory,
}

impl CodeIn {
    pub fn of(mapping: &Mapping) -> Self {
        match (mapping.file.get(), mapping.region.inode) {
            (Some(MappedFile::File { .. }), _) => Self::File,
            (_, 0) => Self::PrivateMemory,
            (Some(MappedFile::Anonymous), _) => Self::SharedMemory,
            _ => Self::File,
        }
    }
}

impl Place {
    /// Where it goes on.
    pub fn ip(&self) -> u64 {
        self.registers.get(IP).unwrap_or(0)
    }

    pub fn sp(&self) -> u64 {
        self.registers.get(SP).unwrap_or(0)
    }

    /// 0 if it is lost.
    pub fn fp(&self) -> u64 {
        self.registers.get(FP).unwrap_or(0)
    }
}

/// What a runtime makes of such a frame.
pub struct Stepped {
    /// The application's functions that run in it.
    pub functions: Option<Arc<Frame>>,
    pub role: Role,
    /// `None` if the frame is the runtime's, and yet its caller cannot be found.
    pub caller: Option<Registers>,
}

/// What a frame's machine code is to the application's functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It does work of its own.
    Shown,
    /// It interprets them, or passes calls on.
    Dispatch,
    /// It is those functions, compiled.
    Replaced,
    /// Likewise, but the runtime keeps their frames to itself.
    Compiled,
}

/// One frame of a walk.
pub struct Walked {
    pub frame: Address,
    /// In the process.
    pub address: u64,
    pub sp: u64,
    pub functions: Option<Arc<Frame>>,
    pub role: Role,
}
