//! The messages of Pyroscope's query API, with only the fields that Grafana uses. Times are Unix
//! milliseconds.

use prost::Message;

use super::{pyroscope::LabelPair, table::Table, tree::Node};

/// Lays out a call tree level by level; `None` for an empty one, which Grafana wants left out.
pub fn flame_graph(nodes: &[Node]) -> Option<FlameGraph> {
    let mut names = Table::default();
    let mut levels: Vec<Level> = Vec::new();
    // For each level, where its last box ended and where its next one starts.
    let (mut ends, mut starts) = (Vec::new(), vec![0]);
    for node in nodes {
        if node.depth == levels.len() {
            levels.push(Level::default());
            ends.push(0);
            starts.push(0);
        }
        let start = starts[node.depth];
        let name = names.intern(node.name, |_| node.name.to_owned());
        levels[node.depth].values.extend([start - ends[node.depth], node.total, node.own, name as u64]);
        ends[node.depth] = start + node.total;
        starts[node.depth] = start + node.total;
        starts[node.depth + 1] = start + node.own;
    }
    let max_self = nodes.iter().map(|node| node.own).max()?;
    Some(FlameGraph { names: names.rows, levels, total: nodes[0].total, max_self })
}

/// `querier.v1.FlameGraph`.
#[derive(Message)]
pub struct FlameGraph {
    #[prost(string, repeated, tag = 1)]
    names: Vec<String>,
    #[prost(message, repeated, tag = 2)]
    levels: Vec<Level>,
    #[prost(uint64, tag = 3)]
    total: u64,
    #[prost(uint64, tag = 4)]
    max_self: u64,
}

#[derive(Message)]
struct Level {
    /// Four to a box: the gap before it, its total, its own value, and the index of its name.
    #[prost(uint64, repeated, tag = 1)]
    values: Vec<u64>,
}

/// The answer to `ProfileTypes`.
#[derive(Message)]
pub struct ProfileTypesResponse {
    #[prost(message, repeated, tag = 1)]
    pub types: Vec<ProfileType>,
}

/// `types.v1.ProfileType`.
#[derive(Message)]
pub struct ProfileType {
    #[prost(string, tag = 1)]
    pub id: String,
    #[prost(string, tag = 2)]
    pub name: String,
    #[prost(string, tag = 4)]
    pub sample_type: String,
    #[prost(string, tag = 5)]
    pub sample_unit: String,
    #[prost(string, tag = 6)]
    pub period_type: String,
    #[prost(string, tag = 7)]
    pub period_unit: String,
}

/// The request of `LabelNames`.
#[derive(Message)]
pub struct LabelNamesRequest {
    #[prost(string, repeated, tag = 1)]
    pub matchers: Vec<String>,
    #[prost(int64, tag = 2)]
    pub start: i64,
    #[prost(int64, tag = 3)]
    pub end: i64,
}

/// The request of `LabelValues`.
#[derive(Message)]
pub struct LabelValuesRequest {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, repeated, tag = 2)]
    pub matchers: Vec<String>,
    #[prost(int64, tag = 3)]
    pub start: i64,
    #[prost(int64, tag = 4)]
    pub end: i64,
}

/// The answer to `LabelNames` and `LabelValues`.
#[derive(Message)]
pub struct Names {
    #[prost(string, repeated, tag = 1)]
    pub names: Vec<String>,
}

/// The request of `SelectSeries`.
#[derive(Message)]
pub struct SelectSeriesRequest {
    #[prost(string, tag = 1)]
    pub type_id: String,
    #[prost(string, tag = 2)]
    pub selector: String,
    #[prost(int64, tag = 3)]
    pub start: i64,
    #[prost(int64, tag = 4)]
    pub end: i64,
    #[prost(string, repeated, tag = 5)]
    pub group_by: Vec<String>,
    /// In seconds.
    #[prost(double, tag = 6)]
    pub step: f64,
    #[prost(int64, tag = 9)]
    pub limit: i64,
}

/// The answer to `SelectSeries`.
#[derive(Message)]
pub struct SelectSeriesResponse {
    #[prost(message, repeated, tag = 1)]
    pub series: Vec<Series>,
}

/// `types.v1.Series`.
#[derive(Message)]
pub struct Series {
    #[prost(message, repeated, tag = 1)]
    pub labels: Vec<LabelPair>,
    #[prost(message, repeated, tag = 2)]
    pub points: Vec<Point>,
}

/// The sum of the step that ends at `timestamp`.
#[derive(Message)]
pub struct Point {
    #[prost(double, tag = 1)]
    pub value: f64,
    #[prost(int64, tag = 2)]
    pub timestamp: i64,
}

/// The request of `SelectMergeStacktraces`.
#[derive(Message)]
pub struct MergeRequest {
    #[prost(string, tag = 1)]
    pub type_id: String,
    #[prost(string, tag = 2)]
    pub selector: String,
    #[prost(int64, tag = 3)]
    pub start: i64,
    #[prost(int64, tag = 4)]
    pub end: i64,
    #[prost(int64, tag = 5)]
    pub max_nodes: i64,
}

/// The answer to `SelectMergeStacktraces`.
#[derive(Message)]
pub struct MergeResponse {
    #[prost(message, optional, tag = 1)]
    pub flame_graph: Option<FlameGraph>,
}
