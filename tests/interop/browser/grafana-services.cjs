// Stand-ins for the services that Grafana's application gives to its packages.

const { DataTopic, EventBusSrv, PanelPlugin, standardFieldConfigEditorRegistry } = require("@grafana/data");
// Unless the real package is asked for, the bundler points this name at grafana-sources.cjs.
const { PrometheusDatasource } = require("@grafana/prometheus");
const runtime = require("@grafana/runtime");
const { sceneGraph } = require("@grafana/scenes");
const { from, map } = require("rxjs");
const { PyroscopeDatasource } = require("./grafana-sources.cjs");

async function send({ url, method, params, data }) {
  const response = await fetch(params ? `${url}?${new URLSearchParams(params)}` : url, { method, body: data && JSON.stringify(data) });
  const answer = { status: response.status, data: await response.json() };
  if (!response.ok) throw answer;
  return answer;
}

function runRequest(source, request, query = (request) => source.query(request)) {
  const isAnnotation = (frame) => frame.meta?.dataTopic === DataTopic.Annotations;
  return from(query(request)).pipe(
    map(({ data, error }) => ({
      state: error ? "Error" : "Done",
      errors: error && [error],
      request,
      timeRange: request.range,
      series: data.filter((frame) => !isAnnotation(frame)),
      annotations: data.filter(isAnnotation),
    })),
  );
}

/** A panel that draws nothing, and takes its unit and links from the dashboard. */
function blankPanel(id) {
  const plugin = new PanelPlugin(() => null).useFieldConfig().setDataSupport({ annotations: true });
  return Object.assign(plugin, { meta: { id, info: {} } });
}

/** `currentScene` returns the open dashboard. */
exports.installServices = async (currentScene) => {
  const replace = (text, scopedVars, format) => sceneGraph.interpolate(currentScene(), text, scopedVars, format);
  runtime.setTemplateSrv({ replace });
  runtime.setBackendSrv({ fetch: (request) => from(send(request)) });
  runtime.setAppEvents(new EventBusSrv());
  runtime.setRunRequest(runRequest);
  runtime.setPluginImportUtils({ getPanelPluginFromCache: blankPanel });
  standardFieldConfigEditorRegistry.setInit(() =>
    ["unit", "links"].map((id) => ({ id, path: id, name: id, process: (value) => value, shouldApply: () => true })),
  );

  const { data } = await send({ url: "/api/datasources" });
  const settings = data.map((one) => ({ ...one, jsonData: one.jsonData ?? {}, meta: { id: one.type } }));
  const sources = settings.map((one) => new (one.type === "prometheus" ? PrometheusDatasource : PyroscopeDatasource)(one));
  const find = (list, { uid }) => list.find((one) => one.uid === replace(uid));
  runtime.setDataSourceSrv({
    getList: ({ pluginId }) => settings.filter((one) => one.type === pluginId),
    getInstanceSettings: (reference) => find(settings, reference),
    get: async (reference) => find(sources, reference),
  });
  // As Explore and the query editor do, after which the real data source knows which metrics are histograms.
  await Promise.all(sources.map((source) => source.languageProvider?.start()));
};
