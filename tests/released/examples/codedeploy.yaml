#!/usr/bin/env bootstrap-agent
# This file is the userdata. Keep the deadline under the gate's 15 minutes.
deadline: 10m
signals: {codedeploy: true}

steps:
  - package: nginx
  - directory: /srv/site
  - name: site
    file: /etc/nginx/conf.d/site.conf
    content: |
      server {
        listen 8080;
        root /srv/site;
      }
  - service: nginx
    restart_on: [site]
