//! What ELF files and the linker do for this processor.

use object::elf;

use crate::arch::Transfer;

/// `e_machine` of the files that run here.
pub const ELF_MACHINE: elf::Machine = elf::EM_X86_64;
/// The relocation that adds a file's load address.
pub const RELATIVE_RELOCATION: elf::RelocationType = elf::R_X86_64_RELATIVE;
/// The size of the huge pages that code is copied to.
pub const HUGE_PAGE_BYTES: u64 = 2 << 20;
/// Where Debian and Ubuntu keep libraries.
pub const LIBRARY_DIRECTORY: &str = "/usr/lib/x86_64-linux-gnu";
/// The size of a stub that calls a function of another file.
pub const PLT_ENTRY_BYTES: u64 = 16;

/// `call [rip + offset]` and `jmp [rip + offset]`.
const THROUGH_SLOT: [[u8; 2]; 2] = [[0xff, 0x15], [0xff, 0x25]];

/// The address of the pointer that the first indirect call or jump in `bytes` goes through. They are
/// one instruction or a PLT stub, and lie at `address`.
pub fn pointer_slot(address: u64, bytes: &[u8]) -> Option<u64> {
    let at = bytes.windows(2).position(|opcode| THROUGH_SLOT.iter().any(|known| known == opcode))?;
    let offset = i32::from_le_bytes(*bytes[at + 2..].first_chunk()?);
    (address + at as u64 + 6).checked_add_signed(offset.into())
}

/// Whatever looks like a call or a jump with a 32-bit offset in `bytes`, which lie at `address`.
pub fn transfers(address: u64, bytes: &[u8]) -> impl Iterator<Item = Transfer> {
    (0..bytes.len()).filter_map(move |at| {
        let (length, is_call, offset) = match bytes[at..] {
            [opcode @ (0xe8 | 0xe9), a, b, c, d, ..] => (5, opcode == 0xe8, [a, b, c, d]),
            [0xff, opcode @ (0x15 | 0x25), a, b, c, d, ..] => (6, opcode == 0x15, [a, b, c, d]),
            _ => return None,
        };
        let end = address.wrapping_add(at as u64 + length);
        Some(Transfer {
            end,
            is_call,
            target: end.wrapping_add_signed(i32::from_le_bytes(offset).into()),
            is_through_slot: length == 6,
        })
    })
}

/// Applies a relocation to the start of `bytes`, which lie at `address`, if it is of a kind that DWARF
/// or a branch uses. `value` is the symbol's address plus the addend. `None` if `bytes` are too few.
pub fn relocate(kind: u32, value: u64, address: u64, bytes: &mut [u8]) -> Option<()> {
    let (value, width) = match elf::RelocationType(kind) {
        elf::R_X86_64_64 => (value, 8),
        elf::R_X86_64_32 => (value, 4),
        elf::R_X86_64_PC32 | elf::R_X86_64_PLT32 => (value.wrapping_sub(address), 4),
        _ => return Some(()),
    };
    bytes.get_mut(..width)?.copy_from_slice(&value.to_le_bytes()[..width]);
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plt_stub_leads_to_its_slot() {
        // As objdump has it: `1030: endbr64; 1034: jmp *0x2fc6(%rip) # 4000`.
        let stub = [0xf3, 0x0f, 0x1e, 0xfa, 0xff, 0x25, 0xc6, 0x2f, 0, 0];
        assert_eq!(pointer_slot(0x1030, &stub), Some(0x4000));
    }

    #[test]
    fn a_relocated_call_reaches_its_symbol() {
        let mut call = [0xe8, 0, 0, 0, 0];
        // R_X86_64_PLT32 is 4, and compilers give it an addend of -4.
        relocate(4, 0x800 - 4, 0x1001, &mut call[1..]).unwrap();
        let code = crate::arch::Code::decode(&[(0x1000, call)]).unwrap();
        assert_eq!(code.instructions()[0].flow, crate::arch::Flow::Call(Some(0x800)));
        assert_eq!(relocate(4, 0, 0, &mut call[2..]), None);
    }
}
