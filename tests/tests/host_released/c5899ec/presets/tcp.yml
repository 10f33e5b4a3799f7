description: TCP connects, sends, incoming segments, retransmissions and closes
probes:
  - tcp_v4_connect
  - {function: tcp_sendmsg, sample: 8}
  - {function: tcp_v4_rcv, sample: 16}
  - __tcp_retransmit_skb
  - tcp_close
