"""Shop platforms' order exports: which of their many columns to take, and what their statuses mean."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ebbwatch.events.files.formats.sheet import Sheet
from ebbwatch.events.ids import plain
from ebbwatch.streams.orders.spec import UNPAID


@dataclass(frozen=True)
class Export:
    """Each row carries its order's total, or nothing on an order's later lines."""

    name: str
    signs: tuple[str, ...]  # a file is this export if it has all the headers of any one of these
    headers: Mapping[str, str] = field(default_factory=dict)  # for a field, the first of these that has values
    unpaid: str = UNPAID
    guest_id: str | None = None
    timezone: str | None = None

    def columns(self, sheet: Sheet) -> dict[str, str]:
        spelled = {plain(header): header for header in sheet.frame.columns}
        chosen = {}
        for name, wanted in self.headers.items():
            present = [spelled[header] for header in wanted.split() if header in spelled]
            filled = [header for header in present if _has_values(sheet, header)]
            if present:
                chosen[name] = (filled or present)[0]
        return chosen


EXPORTS = (
    Export(
        "Shopify",
        ("name financialstatus total", "name lineitemquantity total"),
        {
            "timestamp": "createdat processedat paidat",
            "customer_id": "customerid email",
            "amount": "total",
            "order_id": "name",  # Id is on an order's first line only, and too long to survive a spreadsheet
            "status": "financialstatus",
            "product": "lineitemname lineitemquantity",
        },
    ),
    Export(
        "Stripe",
        ("id amount amountrefunded", "id amount createdutc", "id amount createddateutc"),
        {
            "timestamp": "createddateutc createdutc created",
            "customer_id": "customerid customer customeremail",
            "amount": "convertedamount amount",  # converted to the one currency that the account is paid in
            "refunded": "convertedamountrefunded amountrefunded",
            "currency": "convertedcurrency currency",
            "order_id": "id",
            "status": "status",
        },
        timezone="UTC",
    ),
    Export(
        "WooCommerce",
        (
            "orderno customertype",
            "ordertotalamount",
            "emailbilling",
            "ordertotal billingemail",
            "ordertotal customeruser",
            "paymentmethodtitle",
            "datecreated total status",
        ),
        {
            "timestamp": "orderdate datecreated date",
            "customer_id": "customerid customeruserid customeruser customeremail billingemail emailbilling customer",
            "amount": "ordertotalamount ordertotal total netsales nrevenue nrevenueformatted",
            "order_id": "orderid ordernumber orderno id",
            "status": "orderstatus status",
        },
        unpaid=f"{UNPAID} pending",
        guest_id="0",
    ),
)
SIGNS = {header for export in EXPORTS for sign in export.signs for header in sign.split()}


def recognise(sheet: Sheet) -> Export | None:
    headers = set(map(plain, sheet.frame.columns))
    return next((export for export in EXPORTS if any(headers.issuperset(s.split()) for s in export.signs)), None)


def _has_values(sheet: Sheet, header: str) -> bool:
    cells = sheet.frame[header]
    return not cells.dtype.is_nested() and cells.cast(str).str.contains(r"\S").any()
