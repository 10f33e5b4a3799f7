//! The operands in which a USDT site has its arguments, as the GNU assembler writes them.

use crate::arch::UsdtOperand;

/// The registers in the order of `struct pt_regs`, by the middle of their names.
const REGISTERS: [&str; 20] = [
    "15", "14", "13", "12", "bp", "b", "11", "10", "9", "8", "a", "c", "d", "si", "di", "", "ip", "", "",
    "sp",
];

/// The arguments in a note's list.
pub fn usdt_arguments(list: &str) -> impl Iterator<Item = &str> {
    list.split_whitespace()
}

/// Where a value lies; `None` for an operand with an index register, or in a vector register. `symbol` gives
/// a variable's distance from the site.
pub fn usdt_operand(text: &str, symbol: impl Fn(&str) -> Option<i64>) -> Option<UsdtOperand> {
    if let Some(constant) = text.strip_prefix('$') {
        return number(constant).map(UsdtOperand::Constant);
    }
    let Some((offset, base)) = text.strip_suffix(')').and_then(|inner| inner.split_once('(')) else {
        let is_second_byte = ["%ah", "%bh", "%ch", "%dh"].contains(&text);
        return Some(UsdtOperand::Register { index: register(text)?, byte: is_second_byte.into() });
    };
    let term = |term: &str| {
        if term.is_empty() {
            Some(0)
        } else {
            number(term).or_else(|| symbol(term).filter(|_| base == "%rip"))
        }
    };
    let offset = offset.split('+').try_fold(0i64, |sum, part| sum.checked_add(term(part)?))?;
    Some(UsdtOperand::Memory { index: register(base)?, offset: offset.try_into().ok()? })
}

fn register(name: &str) -> Option<u32> {
    let name = name.strip_prefix('%')?;
    let name = name.strip_prefix(['r', 'e']).unwrap_or(name);
    let endings: &[char] =
        if name.starts_with(|c: char| c.is_ascii_digit()) { &['d', 'w', 'b'] } else { &['x', 'l', 'h'] };
    let middle = name.strip_suffix(endings).unwrap_or(name);
    REGISTERS.iter().position(|own| *own == middle && !middle.is_empty()).map(|index| index as u32)
}

fn number(text: &str) -> Option<i64> {
    let (sign, digits) = text.strip_prefix('-').map_or((1, text), |digits| (-1, digits));
    let magnitude =
        digits.strip_prefix("0x").map_or_else(|| digits.parse(), |digits| u64::from_str_radix(digits, 16));
    Some((magnitude.ok()? as i64).wrapping_mul(sign))
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use libc::user_regs_struct as Registers;

    use super::*;

    #[test]
    fn an_operand_leads_to_the_register_that_ptrace_has_under_its_name() {
        let parse = |text| usdt_operand(text, |name| (name == "NBuffers").then_some(0x100));
        let register = |offset: usize, byte| Some(UsdtOperand::Register { index: offset as u32 / 8, byte });
        let memory = |base: usize, offset| Some(UsdtOperand::Memory { index: base as u32 / 8, offset });
        assert_eq!(["%rax", "%eax", "%ax", "%al"].map(parse), [register(offset_of!(Registers, rax), 0); 4]);
        assert_eq!(["%r8", "%r8d", "%r8b"].map(parse), [register(offset_of!(Registers, r8), 0); 3]);
        assert_eq!(["%rdi", "%edi", "%dil"].map(parse), [register(offset_of!(Registers, rdi), 0); 3]);
        assert_eq!(parse("%dh"), register(offset_of!(Registers, rdx), 1));
        assert_eq!(parse("-0x14(%rbp)"), memory(offset_of!(Registers, rbp), -20));
        assert_eq!(parse("(%rsp)"), memory(offset_of!(Registers, rsp), 0));
        assert_eq!(parse("8+NBuffers(%rip)"), memory(offset_of!(Registers, rip), 0x108));
        assert_eq!(parse("$-5"), Some(UsdtOperand::Constant(-5)));
        assert_eq!(["(%rax,%rdx,8)", "%xmm0", "gone(%rip)", "%"].map(parse), [None; 4]);
    }
}
