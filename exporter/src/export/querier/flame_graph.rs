//! A call tree, laid out level by level.

use prost::Message;
use serde::Serialize;

use super::json::{Long, Longs};
use crate::{
    export::{pprof::ProfileType, table::Table, tree::Node},
    model::ProfileKind,
};

/// `querier.v1.FlameGraph`, or with the totals of two sides `FlameGraphDiff`.
#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FlameGraph {
    #[prost(string, repeated, tag = 1)]
    names: Vec<String>,
    #[prost(message, repeated, tag = 2)]
    levels: Vec<Level>,
    #[prost(uint64, tag = 3)]
    #[serde(with = "Long")]
    total: u64,
    #[prost(uint64, tag = 4)]
    #[serde(with = "Long")]
    max_self: u64,
    #[prost(uint64, optional, tag = 5)]
    #[serde(with = "Side", skip_serializing_if = "Option::is_none")]
    left_ticks: Option<u64>,
    #[prost(uint64, optional, tag = 6)]
    #[serde(with = "Side", skip_serializing_if = "Option::is_none")]
    right_ticks: Option<u64>,
}

type Side = serde_with::As<Option<serde_with::DisplayFromStr>>;

#[derive(Message, Serialize)]
struct Level {
    /// For each box and each side: the gap before it, its total and its own value. Then the index of its name.
    #[prost(uint64, repeated, tag = 1)]
    #[serde(with = "Longs")]
    values: Vec<u64>,
}

impl FlameGraph {
    /// The graph of one profile, or the comparison of two. An empty tree gets a root.
    pub fn new(nodes: &[Node], sides: usize) -> Self {
        let root = [Node::root()];
        let nodes = if nodes.is_empty() { &root } else { nodes };
        let (mut names, mut levels, mut max_self) = (Table::default(), Vec::<Level>::new(), 0);
        // For each level and side, where its last box ended and where its next one starts.
        let (mut ends, mut starts) = (Vec::new(), vec![[0; 2]]);
        for node in nodes {
            if node.depth == levels.len() {
                levels.push(Level::default());
                ends.push([0; 2]);
                starts.push([0; 2]);
            }
            let (depth, values) = (node.depth, &mut levels[node.depth].values);
            for (side, (total, own)) in node.sides().into_iter().enumerate().take(sides) {
                let start = starts[depth][side];
                values.extend([start - ends[depth][side], total, own]);
                (ends[depth][side], starts[depth][side]) = (start + total, start + total);
                starts[depth + 1][side] = start + own;
                max_self = max_self.max(own);
            }
            values.push(names.intern(node.name, |_| node.name.to_owned()) as u64);
        }
        let [left_ticks, right_ticks] = nodes[0].sides().map(|(total, _)| (sides == 2).then_some(total));
        Self { names: names.rows, levels, total: nodes[0].total, max_self, left_ticks, right_ticks }
    }

    pub fn is_empty(&self) -> bool {
        self.total == 0
    }

    /// The JSON of Pyroscope's `render` routes. Unlike protobuf's, it has numbers.
    pub fn flamebearer(&self, kind: ProfileKind) -> String {
        let (name, unit) = ProfileType::from(kind).sample;
        let (units, rate) = if name == "cpu" { ("samples", 1_000_000_000) } else { (unit, 100) };
        let format = if self.left_ticks.is_some() { "double" } else { "single" };
        let metadata =
            serde_json::json!({"format": format, "name": name, "units": units, "sampleRate": rate});
        // Written as text, since a tree of JSON values would take many times the memory.
        let names = serde_json::to_string(&self.names).expect("strings are JSON");
        let levels = Vec::from_iter(self.levels.iter().map(|level| &level.values));
        let levels = serde_json::to_string(&levels).expect("numbers are JSON");
        let (Self { total, max_self, .. }, sides) = (self, self.left_ticks.zip(self.right_ticks));
        let sides = sides.map(|(left, right)| format!(r#","leftTicks":{left},"rightTicks":{right}"#));
        format!(
            r#"{{"version":1,"metadata":{metadata},"flamebearer":{{"names":{names},"levels":{levels},"numTicks":{total},"maxSelf":{max_self}}}{}}}"#,
            sides.unwrap_or_default()
        )
    }
}
