"""Google's Cloud Billing Catalog on loopback. Requests and replies are checked against its discovery document."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

from tests.emulators.gcp import TOKEN
from tests.emulators.gcp.discovery import document

_PAGE_SIZE = 4


def sku(description, dollars, usage="OnDemand"):
    price = {"currencyCode": "USD", "units": str(int(dollars)), "nanos": round(dollars % 1 * 1e9)}
    return {
        "description": description,
        "category": {"usageType": usage},
        "serviceRegions": ["us-central1"],
        "pricingInfo": [{"pricingExpression": {"tieredRates": [{"unitPrice": price}]}}],
    }


class Billing(HTTPServer):
    """Serves `skus`. From the SKU at `broken_from` on, it refuses."""

    def __init__(self, skus):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.skus, self.broken_from = skus, len(skus) + 1
        self.environment = {
            "GOOGLE_OAUTH_ACCESS_TOKEN": TOKEN,
            "GOOGLE_CLOUD_BILLING_CUSTOM_ENDPOINT": f"http://127.0.0.1:{self.server_port}/v1/",
        }
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, target, authorization):
        url, api = urlsplit(target), document("cloudbilling.v1")
        method, query = api.route("GET", url.path), dict(parse_qsl(url.query))
        assert url.path == "/v1/services/6F81-5844-456A/skus"
        api.check_request(method, query, None)
        start = int(query.get("pageToken", 0))
        if authorization != f"Bearer {TOKEN}" or start >= self.broken_from:
            return 403, {"error": {"code": 403, "message": "The caller does not have permission"}}
        end = start + _PAGE_SIZE
        reply = {"skus": self.skus[start:end], "nextPageToken": str(end) if end < len(self.skus) else ""}
        api.check(reply, method["response"], "reply")
        return 200, reply


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, reply = self.server.answer(self.path, self.headers["Authorization"])
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    with Billing([sku("Nvidia Tesla T4 GPU running in Americas", 0.35)]) as billing:
        print("\n".join(f"export {name}={value}" for name, value in billing.environment.items()), flush=True)
        threading.Event().wait()
