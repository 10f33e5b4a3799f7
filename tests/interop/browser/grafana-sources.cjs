// Stand-ins for the browser halves of Grafana's two data sources. Pyroscope's is not published as a
// package, and @grafana/prometheus is under the AGPL, so it is no dependency of this project.

const { DataTopic, escapeRegex, renderLegendFormat } = require("@grafana/data");
const { DataSourceWithBackend, getTemplateSrv } = require("@grafana/runtime");
const { map, of } = require("rxjs");

/** A variable that can have several values becomes a regular expression inside a PromQL string. */
function inPromQL(value, variable) {
  const text = variable.multi || variable.includeAll ? [value].flat().map(escapeRegex).join("|") : value;
  return JSON.stringify(text).slice(1, -1);
}

/** Turns a classic histogram's cumulative series into one series for each bucket. */
function separateBuckets(frames) {
  const bound = (frame) => Number(frame.fields[1].labels.le.replace("Inf", "Infinity"));
  const buckets = frames.filter((frame) => frame.fields[1]?.labels?.le).sort((one, other) => bound(other) - bound(one));
  for (const [index, below] of buckets.slice(1).entries()) {
    const field = buckets[index].fields[1];
    field.values = field.values.map((value, row) => value - below.fields[1].values[row]);
  }
}

exports.PrometheusDatasource = class extends DataSourceWithBackend {
  interval = "15s";
  annotations = {
    prepareAnnotation: (annotation) => ({ ...annotation, target: { expr: annotation.expr } }),
    processEvents: ({ titleFormat = "", textFormat = "" }, frames) =>
      of(
        frames
          .filter((frame) => frame.length > 0)
          .map(({ fields: [time, { labels }] }) => ({
            time: time.values[0],
            title: renderLegendFormat(titleFormat, labels),
            text: renderLegendFormat(textFormat, labels),
          })),
      ),
  };

  constructor(settings) {
    super(settings);
    this.destinations = settings.jsonData.exemplarTraceIdDestinations ?? [];
  }

  async metricFindQuery(query, { scopedVars }) {
    const [, series, label] = getTemplateSrv().replace(query, scopedVars, inPromQL).match(/^label_values\((.*), (\w+)\)$/);
    const { data } = await this.getResource(`api/v1/label/${label}/values`, { "match[]": series });
    return data.map((text) => ({ text }));
  }

  applyTemplateVariables(query, scopedVars) {
    return { ...query, expr: getTemplateSrv().replace(query.expr, scopedVars, inPromQL) };
  }

  query(request) {
    // Of a panel's queries of one histogram, only the first is sure to get exemplars.
    const targets = request.targets.map((target, index) => ({ ...target, exemplar: target.exemplar && index === 0 }));
    return super.query({ ...request, targets }).pipe(
      map((response) => {
        if (targets[0].format === "heatmap") separateBuckets(response.data);
        response.data.filter((frame) => frame.meta?.custom?.resultType === "exemplar").forEach(this.linkExemplars, this);
        return response;
      }),
    );
  }

  linkExemplars(frame) {
    frame.meta.dataTopic = DataTopic.Annotations;
    for (const { name, url, urlDisplayLabel: title } of this.destinations) {
      const field = frame.fields.find((field) => field.name === name);
      if (field) field.config.links = [{ title, url }];
    }
  }
};

exports.PyroscopeDatasource = class extends DataSourceWithBackend {
  async metricFindQuery({ profileTypeId, labelName }) {
    const values = await this.getResource("labelValues", { label: labelName, query: `{__profile_type__="${profileTypeId}"}` });
    return values.map((text) => ({ text }));
  }

  applyTemplateVariables(query, scopedVars) {
    const [labelSelector, profileTypeId] = [query.labelSelector, query.profileTypeId].map((text) => getTemplateSrv().replace(text, scopedVars));
    return { ...query, labelSelector, profileTypeId };
  }
};
