apiVersion: v2
name: sluice
description: A replacement for kube-proxy that programs nftables incrementally
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [kube-proxy, nftables, networking]
