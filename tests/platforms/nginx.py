"""Real nginx with TLS on a free local port."""

from collections import namedtuple
from pathlib import Path

from .process import Process, checked
from .rig import Rig, free_port, listening
from .tools import installed, program

Certificate = namedtuple("Certificate", "ca cert key")

# Python 3.13 verifies strictly: it wants key identifiers, and a key usage on the CA.
OPENSSL_CONFIG = """
[req]
distinguished_name = name
[name]
[ca]
basicConstraints = critical, CA:TRUE
keyUsage = critical, keyCertSign, cRLSign
subjectKeyIdentifier = hash
[server]
basicConstraints = critical, CA:FALSE
keyUsage = critical, digitalSignature
extendedKeyUsage = serverAuth
subjectAltName = DNS:localhost, IP:127.0.0.1
subjectKeyIdentifier = hash
authorityKeyIdentifier = keyid
"""

# With no master process nginx stays the caller's user, so it can read a test's private folders.
NGINX_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {{}}
http {{
    access_log access.log;
    default_type application/octet-stream;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate server.pem;
        ssl_certificate_key server.key;
{locations}
    }}
}}
"""


def certificate(folder):
    """Makes up a CA and a certificate from it for localhost and 127.0.0.1, and returns their paths."""
    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "openssl.cnf").write_text(OPENSSL_CONFIG)

    def issue(name, subject, *signer):
        command = [program("openssl"), "req", "-x509", "-config", "openssl.cnf", "-extensions", name]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc", "-days", "30"]
        command += ["-subj", subject, "-keyout", f"{name}.key", "-out", f"{name}.pem", *signer]
        checked(Process(command, {}, cwd=folder).wait())

    issue("ca", "/CN=Test CA")
    issue("server", "/CN=localhost", "-CA", "ca.pem", "-CAkey", "ca.key")
    return Certificate(folder / "ca.pem", folder / "server.pem", folder / "server.key")


class Nginx(Rig):
    """Serves `server_block_text`, the inside of a server block, at `url`. Clients must trust `ca`."""

    def __init__(self, root, server_block_text):
        self.root = Path(root).absolute()
        self.access_log = self.root / "access.log"
        self._locations = server_block_text

    def _start(self):
        nginx = installed("nginx") / "usr" / "sbin" / "nginx"
        self.ca = certificate(self.root).ca
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        config = self.root / "nginx.conf"
        config.write_text(NGINX_CONFIG.format(port=self.port, locations=self._locations))
        command = [nginx, "-p", self.root, "-c", config, "-e", "stderr"]
        self.process = self._serve(command, {}, lambda: listening(self.port))
