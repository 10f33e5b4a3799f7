description: TCP segments and SYN-ACKs that are sent again, by peer
events:
  - {name: retransmits, match: "tcp:tcp_retransmit_skb", by: [daddr_v6, state]}
  - {name: synack_retransmits, match: "tcp:tcp_retransmit_synack", by: [sport]}
