//! Tells a copy of one of our breakpoints from a program's own.

use pilotlight_bpf::{arch::PAGE_BYTES, traps::Trap};

use crate::{arch::BREAKPOINT, binary::Source};

/// Besides those at `offsets`, other probes may have had this many in the same block of code.
const OTHER_BREAKPOINTS: usize = 2;

/// Whether a trap lies in a copy of the file's code, at one of the probed `offsets`. Code is copied by the page.
pub fn is_ours(trap: &Trap, file: &Source, offsets: &[u64]) -> bool {
    let (page, block) = (PAGE_BYTES as u64, trap.code.len() as u64);
    let is_copy_of = |offset: u64| {
        let start = offset - offset % block;
        let original = file.read_up_to(start, block).unwrap_or_default();
        let units = trap.code.chunks(BREAKPOINT.len()).zip(original.chunks(BREAKPOINT.len()));
        let changed: Vec<_> =
            (start..).step_by(BREAKPOINT.len()).zip(units).filter(|(_, (now, was))| now != was).collect();
        changed.iter().any(|(place, _)| *place == offset)
            && changed.iter().all(|(_, (now, _))| *now == BREAKPOINT)
            && changed.iter().filter(|(place, _)| !offsets.contains(place)).count() <= OTHER_BREAKPOINTS
    };
    offsets.iter().any(|&offset| offset % page == trap.address % page && is_copy_of(offset))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn only_a_breakpoint_amid_the_files_own_code_is_ours() {
        let code: Vec<u8> = (0..64).collect();
        let file = Source::Memory(Arc::new(code.clone()));
        let trap = |address, around: &[u8]| {
            let mut code: [u8; 16] = around.try_into().unwrap();
            code[4..][..BREAKPOINT.len()].copy_from_slice(BREAKPOINT);
            Trap { time: 1, address, pid: 1, comm: [0; 16], code }
        };
        assert!(is_ours(&trap(0x7000_0014, &code[16..32]), &file, &[0, 20]));
        assert!(!is_ours(&trap(0x7000_0014, &code[16..32]), &file, &[0, 24]));
        assert!(!is_ours(&trap(0x7000_0014, &code[32..48]), &file, &[20]));
        assert!(!is_ours(&trap(0x7000_0014, &BREAKPOINT.repeat(16)[..16]), &file, &[20]));
    }
}
