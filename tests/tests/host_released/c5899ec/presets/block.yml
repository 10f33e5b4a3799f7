description: Submitting and completing block I/O, and the time that tasks wait for it
probes:
  - {function: submit_bio, slow: 10ms}
  - {function: io_schedule, slow: 100ms}
  - blk_update_request
  - blk_done_softirq
