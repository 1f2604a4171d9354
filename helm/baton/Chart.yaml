apiVersion: v2
name: baton
description: Serve many robots from a few GPUs, as a KubeRay RayService
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
