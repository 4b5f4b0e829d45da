version: 0.0
os: linux

files:
  - source: site
    destination: /srv/site

hooks:
  # The first event whose scripts run on a new instance. Keep the gate ahead of your own.
  BeforeInstall:
    - location: scripts/wait-for-boot.sh
      runas: root
      timeout: 960 # a minute more than the script waits, so that it can say why it gave up
