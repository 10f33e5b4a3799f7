//! Puts the frames that an interpreter keeps to itself among the native ones.

use std::ops::Range;

use super::Run;
use crate::{
    symbols::Address,
    unwind::place::{Role, Walked},
};

/// Lists all frames, the leaf first: each run just above the native frame that is running it.
pub fn interleave(
    walked: Vec<Walked>,
    runs: Vec<Run>,
    interpreter: &[Range<u64>],
    shows_dispatch: bool,
    frames: &mut Vec<Address>,
) {
    let calls = calls(&walked, interpreter);
    // A call that has just begun, or is about to end, has no frame.
    let is_early = calls.first() == Some(&0) && calls.len() == runs.len() + 1;
    let hosts = hosts(&walked, &runs, &calls[is_early.into()..]);
    let mut runs =
        runs.into_iter().map(|run| run.frames.into_iter().map(|frame| Address::Source(frame, None)));
    for (index, own) in walked.into_iter().enumerate() {
        let is_host = hosts.contains(&index);
        let is_dispatch =
            is_host || own.role == Role::Dispatch || (!hosts.is_empty() && interprets(&own, interpreter));
        let is_shown = own.role != Role::Replaced && (shows_dispatch || !is_dispatch);
        let generated = if let Address::Jit(address) = own.frame { Some(address) } else { None };
        let functions = own
            .functions
            .map(|frame| Address::Source(frame, generated.filter(|_| own.role == Role::Replaced)));
        // A helper that has no frame of its own was called by the functions; an interpreter is running them.
        let (helper, interpreter) =
            if is_dispatch { (None, Some(own.frame)) } else { (Some(own.frame), None) };
        frames.extend(helper.filter(|_| is_shown));
        frames.extend(functions);
        frames.extend(runs.by_ref().take(hosts.iter().filter(|&&host| host == index).count()).flatten());
        frames.extend(interpreter.filter(|_| is_shown));
    }
    // Their native frames were cut off, or lie on the stack that a fiber was resumed from.
    frames.extend(runs.flatten());
}

/// How many of the native frames are a greenlet's own, if the runs are all of one. Greenlets take turns on their
/// thread's stack, so beyond the frames that started one lies what others have left there.
pub fn greenlet_depth(walked: &[Walked], runs: &[Run], interpreter: &[Range<u64>]) -> Option<usize> {
    let is_greenlets = |own: &Walked| match &own.frame {
        Address::File { binary, .. } => binary.module.path.contains("/_greenlet."),
        _ => false,
    };
    walked.iter().find(|own| is_greenlets(own))?;
    let outermost = *hosts(walked, runs, &calls(walked, interpreter)).get(runs.len().checked_sub(1)?)?;
    let start = outermost + walked[outermost..].iter().position(is_greenlets)?;
    Some(start + walked[start..].iter().take_while(|own| is_greenlets(own)).count())
}

fn interprets(own: &Walked, interpreter: &[Range<u64>]) -> bool {
    own.role == Role::Compiled || interpreter.iter().any(|part| part.contains(&own.address))
}

/// The index of each native frame that is a call of the interpreter.
fn calls(walked: &[Walked], interpreter: &[Range<u64>]) -> Vec<usize> {
    // Compiled code is entered by the interpreter, for the same run.
    let follows_compiled = |index: usize| index > 0 && walked[index - 1].role == Role::Compiled;
    (0..walked.len())
        .filter(|&index| interprets(&walked[index], interpreter) && !follows_compiled(index))
        .collect()
}

/// The index of each run's native frame, as far as there are any.
fn hosts(walked: &[Walked], runs: &[Run], calls: &[usize]) -> Vec<usize> {
    let mut hosts = Vec::new();
    for run in runs {
        let from = hosts.last().map_or(0, |last| last + 1);
        let host = match run.anchor {
            Some(anchor) => walked.windows(2).position(|pair| (pair[0].sp..pair[1].sp).contains(&anchor)),
            None => calls.iter().copied().find(|&index| index >= from),
        };
        match host.filter(|&host| host + 1 >= from) {
            Some(host) => hosts.push(host),
            None => break,
        }
    }
    hosts
}
