//! Divides a function into nodes: its source lines, or else its basic blocks.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use anyhow::{Result, ensure};

use super::{
    TimedFunction,
    dwarf::{Position, Positions},
};
use crate::{
    arch::{Flow, Instruction},
    model::lines::{Line, Report},
};

/// A function, divided.
pub struct Graph {
    pub(super) function: TimedFunction,
    /// The basic blocks that can run during a call, as ranges of the code's instructions.
    pub(super) blocks: Vec<Range<usize>>,
    /// By instruction, the node that its time is billed to; `None` if that is whichever ran before.
    pub(super) labels: Vec<Option<u16>>,
    /// By node: its line, and its first instruction.
    nodes: Vec<(Option<Position>, usize)>,
}

impl Graph {
    /// Divides the function.
    pub fn of(function: TimedFunction) -> Result<Self> {
        let count = function.code.instructions().len();
        ensure!(
            count < usize::from(u16::MAX),
            "{} is too large: it has {count} instructions",
            function.name()
        );
        let mut graph =
            Self { blocks: blocks(&function), labels: vec![None; count], nodes: Vec::new(), function };
        match graph.function.positions.take() {
            Some(positions) => graph.label_lines(&positions),
            None => graph.label_blocks(),
        }
        ensure!(!graph.nodes.is_empty(), "{} has no instruction that can be probed", graph.function.name());
        Ok(graph)
    }

    /// Whether the nodes are source lines.
    pub fn has_lines(&self) -> bool {
        self.nodes.iter().any(|(position, _)| position.is_some())
    }

    /// A report of every node, with no counts.
    pub fn outline(&self) -> Report {
        let instructions = self.instructions();
        let line = |(id, (position, first)): (u32, &(Option<Position>, usize))| Line {
            id,
            file: position.as_ref().map(|position| position.file.to_string()),
            line: position.as_ref().map(|position| position.line),
            offset: instructions[*first].address.wrapping_sub(self.function.code.entry()) as i64,
            place: self.function.offset_text(instructions[*first].address),
            ..Line::default()
        };
        let mut lines: Vec<_> = (0..).zip(&self.nodes).map(line).collect();
        for (instruction, label) in instructions.iter().zip(&self.labels) {
            if let (Some(callee), Some(node)) = (self.function.callees.get(&instruction.address), label) {
                let callees = &mut lines[usize::from(*node)].callees;
                callees.extend((!callees.contains(callee)).then(|| callee.clone()));
            }
        }
        Report { function: self.function.name(), lines, ..Report::default() }
    }

    pub(super) fn instructions(&self) -> &[Instruction] {
        self.function.code.instructions()
    }

    pub(super) fn node_count(&self) -> u16 {
        self.nodes.len() as u16
    }

    fn label_blocks(&mut self) {
        for block in self.blocks.clone() {
            if self.instructions()[block.clone()].iter().any(|one| self.function.takes_probe(one)) {
                self.labels[block.clone()].fill(Some(self.nodes.len() as u16));
                self.nodes.push((None, block.start));
            }
        }
    }

    fn label_lines(&mut self, positions: &Positions) {
        let mut spans = Vec::new();
        for block in &self.blocks {
            let line_starts = self.line_starts(block.clone(), positions);
            let ends = line_starts.iter().skip(1).map(|(start, _)| *start).chain([block.end]);
            for (index, (&(start, position), end)) in line_starts.iter().zip(ends).enumerate() {
                spans.push((position, if index == 0 { block.start } else { start }..end));
            }
        }
        let mut firsts = BTreeMap::new();
        for (position, span) in &spans {
            firsts.entry(*position).or_insert(span.start);
        }
        self.nodes = firsts.into_iter().map(|(position, first)| (Some(position.clone()), first)).collect();
        for (position, span) in spans {
            let node = self.nodes.partition_point(|(own, _)| own.as_ref() < Some(position));
            self.labels[span].fill(Some(node as u16));
        }
    }

    /// Where each line of a block starts. An optimiser shuffles the pieces of neighbouring lines,
    /// and a line that ran once must count once. So a line is placed at its calls, else at its
    /// branch, else at the first piece of its statement; other pieces join the line before them.
    fn line_starts<'a>(&self, block: Range<usize>, positions: &'a Positions) -> Vec<(usize, &'a Position)> {
        let instructions = &self.instructions()[block.clone()];
        let (first, last) = (&instructions[0], &instructions[instructions.len() - 1]);
        let line_of = |instruction: &Instruction| positions.at(instruction.address);
        let calls = |instruction: &Instruction| self.function.callees.contains_key(&instruction.address);
        let mut placed: BTreeSet<_> =
            instructions.iter().filter(|one| calls(one)).filter_map(line_of).collect();
        let by_branch = matches!(last.flow, Flow::Branch { .. } | Flow::Switch)
            && line_of(last).is_some_and(|line| placed.insert(line));
        let statements = positions.statements_in(first.address..last.end());

        let (mut line_starts, mut start) = (Vec::new(), block.start);
        for piece in instructions.chunk_by(|one, next| line_of(one) == line_of(next)) {
            let is_code = piece.iter().any(|one| self.function.takes_probe(one));
            if let Some(line) = line_of(&piece[0]).filter(|_| is_code)
                && (piece.iter().any(calls)
                    || (by_branch && start + piece.len() == block.end)
                    || (statements.contains(line) && placed.insert(line)))
            {
                line_starts.push((start, line));
            }
            start += piece.len();
        }
        if line_starts.is_empty() && first.address == self.function.entry() {
            let mut from_entry = self.instructions()[block.start..].iter();
            line_starts.extend(from_entry.find_map(line_of).map(|line| (block.start, line)));
        }
        line_starts
    }
}

/// The basic blocks, the body's first. Padding is left out, and so is Go's stack
/// check, which runs outside a call.
fn blocks(function: &TimedFunction) -> Vec<Range<usize>> {
    let (code, entry) = (&function.code, function.entry());
    let mut targets = code.branch_targets();
    targets.insert(entry);
    let continues = |one: &Instruction, next: &Instruction| {
        matches!(one.flow, Flow::Next | Flow::Call(_))
            && one.end() == next.address
            && !targets.contains(&next.address)
    };
    let (mut blocks, mut end, mut fallen_into) = (Vec::new(), 0, false);
    for block in code.instructions().chunk_by(continues) {
        let (first, last) = (&block[0], &block[block.len() - 1]);
        let is_reached = fallen_into || targets.contains(&first.address);
        let padding =
            block.iter().take_while(|one| !is_reached && (one.is_nop || one.flow == Flow::Stop)).count();
        let checks_stack = entry != code.entry()
            && ((code.entry()..entry).contains(&first.address) || last.flow == Flow::Jump(code.entry()));
        end += block.len();
        fallen_into = last.flow.falls_through() && padding < block.len();
        if padding < block.len() && !checks_stack {
            blocks.push(end - block.len() + padding..end);
        }
    }
    blocks.sort_by_key(|block| code.instructions()[block.start].address.wrapping_sub(code.entry()));
    blocks
}
