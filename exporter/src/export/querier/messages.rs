//! The messages, with the fields that Grafana uses and every filter. Times are Unix milliseconds. In JSON, a
//! field of a request may also have its name in the schema.

use prost::Message;
use serde::{Deserialize, Deserializer, Serialize};

use super::{
    FlameGraph,
    json::{Long, enumerated},
};
use crate::export::pyroscope::LabelPair;

/// The values of [`MergeRequest::format`] that are served, besides 0 for a flame graph.
pub const FLAME_GRAPH: i32 = 1;
pub const PPROF: i32 = 4;

fn format<'de, D: Deserializer<'de>>(input: D) -> Result<i32, D::Error> {
    enumerated(input, "PROFILE_FORMAT_", &["UNSPECIFIED", "FLAMEGRAPH", "TREE", "DOT", "PPROF"])
}

fn aggregation<'de, D: Deserializer<'de>>(input: D) -> Result<i32, D::Error> {
    enumerated(input, "TIME_SERIES_AGGREGATION_TYPE_", &["SUM", "AVERAGE"])
}

/// A request or an answer that says nothing.
#[derive(Message, Deserialize, Serialize)]
pub struct Empty {}

/// The answer to `ProfileTypes`.
#[derive(Message, Serialize)]
pub struct ProfileTypesResponse {
    #[prost(message, repeated, tag = 1)]
    #[serde(rename = "profileTypes")]
    pub types: Vec<ProfileType>,
}

/// `types.v1.ProfileType`.
#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ProfileType {
    #[prost(string, tag = 1)]
    #[serde(rename = "ID")]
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

/// The answer to `GetProfileStats`.
#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ProfileStats {
    #[prost(bool, tag = 1)]
    pub data_ingested: bool,
    #[prost(int64, tag = 2)]
    #[serde(with = "Long")]
    pub oldest_profile_time: i64,
    #[prost(int64, tag = 3)]
    #[serde(with = "Long")]
    pub newest_profile_time: i64,
}

/// The request of `LabelNames`.
#[derive(Message, Deserialize)]
#[serde(default)]
pub struct LabelNamesRequest {
    #[prost(string, repeated, tag = 1)]
    pub matchers: Vec<String>,
    #[prost(int64, tag = 2)]
    #[serde(with = "Long")]
    pub start: i64,
    #[prost(int64, tag = 3)]
    #[serde(with = "Long")]
    pub end: i64,
}

/// The request of `LabelValues`.
#[derive(Message, Deserialize)]
#[serde(default)]
pub struct LabelValuesRequest {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, repeated, tag = 2)]
    pub matchers: Vec<String>,
    #[prost(int64, tag = 3)]
    #[serde(with = "Long")]
    pub start: i64,
    #[prost(int64, tag = 4)]
    #[serde(with = "Long")]
    pub end: i64,
}

/// The answer to `LabelNames` and `LabelValues`.
#[derive(Message, Serialize)]
pub struct Names {
    #[prost(string, repeated, tag = 1)]
    pub names: Vec<String>,
}

/// The request of `Series`.
#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SeriesRequest {
    #[prost(string, repeated, tag = 1)]
    pub matchers: Vec<String>,
    #[prost(string, repeated, tag = 2)]
    #[serde(alias = "label_names")]
    pub label_names: Vec<String>,
    #[prost(int64, tag = 3)]
    #[serde(with = "Long")]
    pub start: i64,
    #[prost(int64, tag = 4)]
    #[serde(with = "Long")]
    pub end: i64,
}

/// The answer to `Series`.
#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SeriesResponse {
    #[prost(message, repeated, tag = 2)]
    pub labels_set: Vec<LabelSet>,
}

/// `types.v1.Labels`.
#[derive(Message, Serialize)]
pub struct LabelSet {
    #[prost(message, repeated, tag = 1)]
    pub labels: Vec<LabelPair>,
}

/// The request of `SelectSeries`.
#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SelectSeriesRequest {
    #[prost(string, tag = 1)]
    #[serde(rename = "profileTypeID", alias = "profile_typeID")]
    pub type_id: String,
    #[prost(string, tag = 2)]
    #[serde(rename = "labelSelector", alias = "label_selector")]
    pub selector: String,
    #[prost(int64, tag = 3)]
    #[serde(with = "Long")]
    pub start: i64,
    #[prost(int64, tag = 4)]
    #[serde(with = "Long")]
    pub end: i64,
    #[prost(string, repeated, tag = 5)]
    #[serde(alias = "group_by")]
    pub group_by: Vec<String>,
    /// In seconds.
    #[prost(double, tag = 6)]
    #[serde(with = "Long")]
    pub step: f64,
    /// 0 for sums.
    #[prost(int32, tag = 7)]
    #[serde(deserialize_with = "aggregation")]
    pub aggregation: i32,
    #[prost(message, optional, tag = 8)]
    #[serde(alias = "stack_trace_selector")]
    pub stack_trace_selector: Option<StackSelector>,
    #[prost(int64, tag = 9)]
    #[serde(with = "Long")]
    pub limit: i64,
}

/// The answer to `SelectSeries`.
#[derive(Message, Serialize)]
pub struct SelectSeriesResponse {
    #[prost(message, repeated, tag = 1)]
    pub series: Vec<Series>,
}

/// `types.v1.Series`.
#[derive(Message, Serialize)]
pub struct Series {
    #[prost(message, repeated, tag = 1)]
    pub labels: Vec<LabelPair>,
    #[prost(message, repeated, tag = 2)]
    pub points: Vec<Point>,
}

/// The sum of the step that ends at `timestamp`.
#[derive(Message, Serialize)]
pub struct Point {
    #[prost(double, tag = 1)]
    pub value: f64,
    #[prost(int64, tag = 2)]
    #[serde(with = "Long")]
    pub timestamp: i64,
}

/// `types.v1.StackTraceSelector`.
#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StackSelector {
    /// The functions with which a stack must begin, the root first.
    #[prost(message, repeated, tag = 1)]
    #[serde(alias = "call_site")]
    pub call_site: Vec<Call>,
    #[prost(message, optional, tag = 2)]
    #[serde(alias = "go_pgo")]
    pub go_pgo: Option<Empty>,
}

/// `types.v1.Location`.
#[derive(Message, Deserialize)]
#[serde(default)]
pub struct Call {
    #[prost(string, tag = 1)]
    pub name: String,
}

/// The request of `SelectMergeStacktraces`, and a side of `Diff`.
#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MergeRequest {
    #[prost(string, tag = 1)]
    #[serde(rename = "profileTypeID", alias = "profile_typeID")]
    pub type_id: String,
    #[prost(string, tag = 2)]
    #[serde(rename = "labelSelector", alias = "label_selector")]
    pub selector: String,
    #[prost(int64, tag = 3)]
    #[serde(with = "Long")]
    pub start: i64,
    #[prost(int64, tag = 4)]
    #[serde(with = "Long")]
    pub end: i64,
    #[prost(int64, tag = 5)]
    #[serde(alias = "max_nodes", with = "Long")]
    pub max_nodes: i64,
    #[prost(int32, tag = 6)]
    #[serde(deserialize_with = "format")]
    pub format: i32,
    #[prost(message, optional, tag = 7)]
    #[serde(alias = "stack_trace_selector")]
    pub stack_trace_selector: Option<StackSelector>,
    #[prost(string, repeated, tag = 8)]
    #[serde(alias = "profile_id_selector")]
    pub profile_id_selector: Vec<String>,
    #[prost(string, repeated, tag = 10)]
    #[serde(alias = "trace_id_selector")]
    pub trace_id_selector: Vec<String>,
    #[prost(string, repeated, tag = 11)]
    #[serde(alias = "span_selector")]
    pub span_selector: Vec<String>,
}

/// The request of `SelectMergeProfile`.
#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MergeProfileRequest {
    #[prost(string, tag = 1)]
    #[serde(rename = "profileTypeID", alias = "profile_typeID")]
    pub type_id: String,
    #[prost(string, tag = 2)]
    #[serde(rename = "labelSelector", alias = "label_selector")]
    pub selector: String,
    #[prost(int64, tag = 3)]
    #[serde(with = "Long")]
    pub start: i64,
    #[prost(int64, tag = 4)]
    #[serde(with = "Long")]
    pub end: i64,
    #[prost(message, optional, tag = 6)]
    #[serde(alias = "stack_trace_selector")]
    pub stack_trace_selector: Option<StackSelector>,
    #[prost(string, repeated, tag = 7)]
    #[serde(alias = "profile_id_selector")]
    pub profile_id_selector: Vec<String>,
    #[prost(string, repeated, tag = 8)]
    #[serde(alias = "trace_id_selector")]
    pub trace_id_selector: Vec<String>,
}

/// The request of `Diff`.
#[derive(Message, Deserialize)]
#[serde(default)]
pub struct DiffRequest {
    #[prost(message, optional, tag = 1)]
    pub left: Option<MergeRequest>,
    #[prost(message, optional, tag = 2)]
    pub right: Option<MergeRequest>,
}

/// The answer to `SelectMergeStacktraces` and `Diff`.
#[derive(Message, Serialize)]
pub struct FlameGraphResponse {
    #[prost(message, optional, tag = 1)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flamegraph: Option<FlameGraph>,
}
