# The chart with everything switched on.
auth: {existingSecret: scrape}
podMonitor: {enabled: true}
prometheusRule: {enabled: true}
dashboards: {enabled: true}
config:
  window: 2s
  # Emulation makes everything cost tens of times more.
  limits: {cpu: "off", cpu_per_core: "off"}
