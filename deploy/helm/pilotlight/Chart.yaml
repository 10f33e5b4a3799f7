apiVersion: v2
name: pilotlight
description: CPU stacks, function latencies and packet drops from every node
type: application
version: 0.1.0
appVersion: 0.1.0
# The securityContext's appArmorProfile exists from 1.30.
kubeVersion: ">=1.30.0-0"
