//! A profile, or two that are compared, as a call tree of bounded size.

use std::{collections::BinaryHeap, ops::Range, sync::Arc};

use crate::model::{Frame, Profile};

/// The name of the node that stands for pruned siblings.
pub const OTHER: &str = "other";

/// One box of a flame graph.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node<'a> {
    pub name: &'a str,
    pub is_kernel: bool,
    /// Whether an interpreter or a JIT runs it.
    pub is_runtime: bool,
    /// 0 for the root.
    pub depth: usize,
    /// The value of this node and all below it.
    pub total: u64,
    /// The value of the stacks that end here.
    pub own: u64,
    /// What the second profile adds to `total` and to `own`.
    second: (u64, u64),
}

impl Node<'_> {
    pub fn root() -> Self {
        Self { name: "total", ..Self::default() }
    }

    /// Each profile's total and own value.
    pub fn sides(&self) -> [(u64, u64); 2] {
        [(self.total - self.second.0, self.own - self.second.1), self.second]
    }

    fn with_total(self, samples: &[Descent]) -> Self {
        let (total, second) = weight(samples);
        Self { total, second: (second, 0), ..self }
    }
}

/// What is left of one sample's stack below the node that it has reached.
struct Descent<'a> {
    comm: Option<&'a str>,
    frames: &'a [Arc<Frame>],
    /// The functions of the outermost frame that are already passed.
    passed: u32,
    is_second: bool,
    value: u64,
}

impl<'a> Descent<'a> {
    fn next(&self) -> Option<(&'a str, bool, bool)> {
        self.comm.map(|comm| (comm, false, false)).or_else(|| {
            let frame = self.frames.last()?;
            Some((
                &*frame.lines.iter().nth_back(self.passed as usize)?.function,
                frame.is_kernel(),
                frame.language().is_some(),
            ))
        })
    }

    fn descend(&mut self) {
        if let (None, Some((outermost, rest))) = (self.comm.take(), self.frames.split_last()) {
            self.passed += 1;
            if self.passed as usize >= outermost.lines.len() {
                (self.frames, self.passed) = (rest, 0);
            }
        }
    }
}

struct Branch<'a> {
    node: Node<'a>,
    /// The samples that pass through it.
    samples: Range<usize>,
    /// Its children, once it is chosen to be kept.
    children: Option<Range<usize>>,
}

/// The `most` heaviest nodes in depth-first order, siblings by name, under a root named `total`;
/// and an [`OTHER`] for each node's pruned children. Nothing if the profile is empty. With
/// `by_process`, the root's children are process names.
///
/// The tree grows from the root, heaviest first, so what is pruned is never built.
pub fn call_tree(profiles: &[Profile], most: usize, by_process: bool) -> Vec<Node<'_>> {
    let samples = profiles.iter().enumerate().flat_map(|(side, profile)| {
        profile.samples.iter().filter(|sample| sample.value > 0).map(move |sample| Descent {
            comm: sample.process().filter(|_| by_process),
            frames: sample.stack.frames(),
            passed: 0,
            is_second: side > 0,
            value: sample.value,
        })
    });
    let mut samples: Vec<_> = samples.collect();
    if samples.is_empty() {
        return Vec::new();
    }
    let root = Node::root().with_total(&samples);
    let mut candidates = BinaryHeap::from([(root.total, 0)]);
    let mut branches = vec![Branch { node: root, samples: 0..samples.len(), children: None }];
    for _ in 0..most.max(1) {
        let Some((_, index)) = candidates.pop() else { break };
        let children = grow(&mut branches, index, &mut samples);
        candidates.extend(children.map(|child| (branches[child].node.total, child)));
    }
    flatten(&branches)
}

/// The tree, with fewer than `most` nodes if their `cost` would not fit in `room`.
pub fn call_tree_within(
    profiles: &[Profile],
    mut most: usize,
    by_process: bool,
    room: usize,
    cost: impl Fn(&[Node]) -> usize,
) -> Vec<Node<'_>> {
    loop {
        let nodes = call_tree(profiles, most, by_process);
        if most <= 1 || cost(&nodes) <= room {
            return nodes;
        }
        most = most.min(nodes.len()) * 2 / 3;
    }
}

/// That of all the samples, and of the second profile's.
fn weight(samples: &[Descent]) -> (u64, u64) {
    let second = samples.iter().filter(|sample| sample.is_second);
    (samples.iter().map(|sample| sample.value).sum(), second.map(|sample| sample.value).sum())
}

/// Sorts a branch's samples into its children.
fn grow<'a>(branches: &mut Vec<Branch<'a>>, index: usize, samples: &mut [Descent<'a>]) -> Range<usize> {
    let (first_child, depth) = (branches.len(), branches[index].node.depth + 1);
    let mut start = branches[index].samples.start;
    let samples = &mut samples[branches[index].samples.clone()];
    samples.sort_unstable_by_key(Descent::next);
    for same in samples.chunk_by_mut(|left, right| left.next() == right.next()) {
        match same[0].next() {
            None => (branches[index].node.own, branches[index].node.second.1) = weight(same),
            Some((name, is_kernel, is_runtime)) => {
                let node = Node { name, is_kernel, is_runtime, depth, ..Node::default() }.with_total(same);
                branches.push(Branch { node, samples: start..start + same.len(), children: None });
                same.iter_mut().for_each(Descent::descend);
            }
        }
        start += same.len();
    }
    branches[index].children = Some(first_child..branches.len());
    first_child..branches.len()
}

fn flatten<'a>(branches: &[Branch<'a>]) -> Vec<Node<'a>> {
    let mut nodes = Vec::new();
    let mut pending = vec![(branches[0].node.clone(), branches[0].children.clone())];
    while let Some((node, children)) = pending.pop() {
        let children = &branches[children.unwrap_or_default()];
        let pruned = children.iter().filter(|child| child.children.is_none()).map(|child| &child.node);
        let (total, second) = pruned.fold((0, 0), |sums, node| (sums.0 + node.total, sums.1 + node.second.0));
        if total > 0 {
            let (depth, second) = (node.depth + 1, (second, second));
            let other = Node { name: OTHER, depth, total, own: total, second, ..Node::default() };
            pending.push((other, None));
        }
        let kept = children.iter().rev().filter(|child| child.children.is_some());
        pending.extend(kept.map(|child| (child.node.clone(), child.children.clone())));
        nodes.push(node);
    }
    nodes
}
