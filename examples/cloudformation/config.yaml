# Keep the deadline under the stack's 35-minute timeouts, with room for the boot itself.
deadline: 10m

steps:
  - package: nginx
  - name: site
    file: /etc/nginx/conf.d/hello.conf
    content: |
      server {
        listen 8080;
        return 200 "hello from {{ instance.id }} in {{ instance.zone }}\n";
      }
  - service: nginx
    restart_on: [site]
  - wait: http://127.0.0.1:8080/
