description: The time that each block device takes for a request, from issue to completion
probes:
  - {name: disk, from: "block:block_rq_issue", to: "block:block_rq_complete", key: [dev, sector], by: [dev, rwbs]}
