"""Order files: lines, repeats, refunds and shop platforms' exports."""

import pytest

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.files import ReadOptions, read_orders

LINES = """InvoiceNo,StockCode,Quantity,InvoiceDate,UnitPrice,CustomerID
1,mug,3,2024-01-01 10:01,0.335,ann
1,pen,1,2024-01-01 10:00,0.001,ann
1,pen,1,2024-01-01 10:00,0.001,ann
2,mug,1,2024-01-02 10:00,2,
2,mug,1,2024-01-02 10:00,2,
C3,mug,-1,2024-01-03 10:00,0.335,ann
"""
SUMMED = [("ann", "1", 1.007), (None, "2", 2), (None, "2#2", 2), ("ann", "C3", -0.335)]


def orders(source, **options):
    return read_orders(source, ReadOptions(**options)).frame.select("customer_id", "order_id", "amount").rows()


def test_lines_are_summed_and_take_the_earliest_time(saved):
    loaded = read_orders(saved(LINES))
    assert orders("data.csv") == SUMMED
    assert orders(read_orders("data.csv").frame) == SUMMED
    assert (loaded.frame["timestamp"][0].minute, loaded.origin(3)) == (0, "data.csv, line 7")


def test_a_file_given_twice_counts_once(saved):
    assert orders([saved(LINES), saved(LINES, "copy.csv")]) == SUMMED
    assert read_orders(["data.csv", "copy.csv"]).duplicates == 6


def test_an_order_may_run_over_two_files(saved):
    header, first, *rest = LINES.splitlines(keepends=True)
    assert orders([saved(header + first), saved(header + "".join(rest), "next.csv")]) == SUMMED


@pytest.mark.parametrize("amount", ["amount", "quantity,unit_price"])
def test_a_later_export_of_an_order_is_an_update(saved, amount):
    def export(price, day):
        cells = price if amount == "amount" else f"1,{price}"
        return saved(f"timestamp,customer_id,order_id,{amount},updated_at\n2024-01-01,a,1,{cells},2024-01-0{day}", day)

    versions = read_orders([export(4, "9"), export(5, "2"), export(4, "9")]).frame
    assert [(amount, updated.day) for amount, updated in versions["amount", "updated_at"].rows()] == [(4, 9), (5, 2)]


def test_rows_with_no_id_are_known_by_content_and_occurrence(saved):
    row = "2024-01-01,a,5\n"
    twice = orders(saved("date,customer,total\n" + row * 2))
    longer = orders(saved("date,customer,total\n2023-12-31,b,5\n" + row * 3, "longer.csv"))
    assert twice == longer[1:3] == [("a", "11332116125074324672", 5), ("a", "11332116125074324673", 5)]
    assert orders(["data.csv", "longer.csv"]) == longer


def test_refunds_are_negative_and_each_counts_once(saved):
    rows = "01,a,1,50,purchase\n01,a,1,50,purchase\n02,a,1,5,Refund\n02,a,1,5,Refund\n03,a,1,-5,refund\n04,a,2,5,gift\n"
    loaded = read_orders(
        saved("timestamp,customer_id,order_id,amount,type\n" + "".join(f"2024-01-{r}\n" for r in rows.split()))
    )
    assert loaded.frame["amount"].to_list() == [50, -5, -5]
    assert loaded.frame["refund_id"][1:].n_unique() == 2
    assert (loaded.duplicates, loaded.rejects[0].reason) == (2, "type 'gift' is neither purchase nor refund.")


@pytest.mark.parametrize(
    ("header", "first", "second", "total"),
    [
        ("Product,Sales", "a,5", "b,7", 12),
        ("Product,Amount", "a,12", "b,12", 12),
        ("Product,Amount", "a,12", "b,", 12),
        ("Product,Line total", "a,6", "b,6", 12),
        ("Qty,Price,Amount", "1,6,6", "2,3,6", 12),
        ("Qty,Price,Order total", "1,6,14", "2,3,14", 14),
    ],
)
def test_an_amount_on_each_line_is_the_lines_or_the_orders(saved, header, first, second, total):
    path = saved(f"Date,Customer,Order ID,{header}\n2024-01-01,a,1,{first}\n2024-01-01,a,1,{second}\n")
    assert (orders(path), read_orders(path).rejects) == ([("a", "1", total)], [])


def test_rows_that_could_be_lines_or_versions_need_a_choice(saved):
    rows = (f"2024-01-01,a,{order},{amount}\n" for order in range(10) for amount in (1, 2))
    path = saved("timestamp,customer_id,order_id,amount\n" + "".join(rows))
    with pytest.raises(EbbwatchError, match="--rows lines"):
        orders(path)
    assert [orders(path, rows=rows)[0][2] for rows in ("lines", "orders")] == [3, 2]


def test_two_columns_that_could_be_the_amount(saved):
    path = saved("date,customer,Net amount,Gross amount\n2024-01-01,a,10,12\n")
    with pytest.raises(EbbwatchError, match='--column amount="Net amount"'):
        orders(path)
    assert orders(path, columns={"amount": "gross_amount"})[0][2] == 12


def test_an_amount_past_the_streams_limit_is_set_aside(saved):
    loaded = read_orders(saved("date,customer,amount\n2024-01-01,a,1e13\n2024-01-01,a,\n2024-01-01,a,0\n"))
    assert (len(loaded.frame), len(loaded.rejects)) == (1, 2)


SHOPIFY = """Name,Email,Financial Status,Paid at,Currency,Subtotal,Total,Created at,Lineitem quantity,Lineitem name,\
Lineitem price,Notes,Cancelled at,Refunded Amount,Id
#1,Ann@example.com,paid,,USD,40.00,45.00,2024-01-01 10:00:00 -0500,2,Mug,15.00,"Ring,
then knock",,0.00,5.1E+12
#1,Ann@example.com,,,,,,2024-01-01 10:00:00 -0500,1,Pen,10.00,,,,
#2,ann@example.com,partially_refunded,,USD,20.00,20.00,2024-01-02 10:00:00 -0500,1,Cap,20.00,,,5.00,5.1E+12
#3,bo@example.com,voided,,USD,9.00,9.00,2024-01-03 10:00:00 -0500,1,Pen,9.00,,,0.00,5.1E+12
#4,ann@example.com,refunded,,USD,9.00,9.00,2024-01-04 10:00:00 -0500,1,Pen,9.00,,2024-01-05 10:00:00 -0500,9.00,5.1E+12
#5,,paid,,USD,7.00,7.00,2024-01-05 10:00:00 -0500,1,Pin,3.00,,,0.00,5.1E+12
#5,,,,,,,2024-01-05 10:00:00 -0500,1,Pin,4.00,,,,
"""
STRIPE = """id,Created date (UTC),Amount,Amount Refunded,Currency,Converted Amount,Converted Amount Refunded,\
Converted Currency,Fee,Refunded date (UTC),Status,Customer ID,Customer Email
ch_1,2024-01-01 15:00:00,"50,00","0,00",usd,"45,00","0,00",eur,"1,00",,Paid,cus_a,ann@example.com
ch_2,2024-01-02 15:00:00,"20,00","5,00",eur,"20,00","5,00",eur,"1,00",2024-01-09 15:00:00,Paid,cus_a,ann@example.com
,2024-01-03 15:00:00,"9,00",,eur,,,,,,canceled,cus_b,
ch_3,2024-01-03 15:00:00,"9,00","0,00",eur,,,,,,Failed,cus_b,
"""
WOO_ANALYTICS = """Date,Order #,N. Revenue (formatted),Status,Customer,Customer type,Product(s),Items sold,Net Sales
2024-01-01 15:00:00,1,$45.00,completed,Ann Lee,new,"2x Mug, 1x Pen",3,45
2024-01-02 15:00:00,2,$20.00,refunded,Ann Lee,returning,1x Cap,1,20
2024-01-03 15:00:00,2,-$20.00,refunded,Ann Lee,returning,1x Cap,-1,-20
2024-01-04 15:00:00,3,$9.00,pending,Bo Ek,new,1x Pen,1,9
"""
WOO_PLUGIN = """Order Number,Order Status,Order Date,Email (Billing),Order Subtotal Amount,Order Refund Amount,\
Order Total Amount,Item Name,Quantity (- Refund),Item Cost
1,Completed,2024-01-01 15:00,ann@example.com,40,5,45,Mug,2,15
1,Completed,2024-01-01 15:00,ann@example.com,40,5,45,Pen,1,10
2,Pending payment,2024-01-02 15:00,bo@example.com,9,0,9,Pen,1,9
"""
WOO_TABLE = """order_id,order_number,order_date,paid_date,status,order_total,order_currency,customer_id,billing_email
1,A1,2024-01-01 15:00:00,,wc-processing,45.00,USD,7,ann@example.com
2,A2,2024-01-02 15:00:00,,wc-refunded,20.00,USD,7,ann@example.com
3,A3,2024-01-03 15:00:00,,wc-completed,7.00,USD,0,cy@example.com
4,A4,2024-01-04 15:00:00,,wc-cancelled,9.00,USD,8,bo@example.com
"""
ANN = "ann@example.com"


@pytest.mark.parametrize(
    ("export", "platform", "expected"),
    [
        (SHOPIFY, "Shopify", [(ANN, "#1", 45), (ANN, "#2", 20), (ANN, "#2", -5), (None, "#5", 7)]),
        (STRIPE, "Stripe", [("cus_a", "ch_1", 45), ("cus_a", "ch_2", 20), ("cus_a", "ch_2", -5)]),
        (WOO_ANALYTICS, "WooCommerce", [("Ann Lee", "1", 45), ("Ann Lee", "2", 20), ("Ann Lee", "2", -20)]),
        (WOO_PLUGIN, "WooCommerce", [(ANN, "1", 45), (ANN, "1", -5)]),
        (WOO_TABLE, "WooCommerce", [("7", "1", 45), ("7", "2", 20), ("7", "2", -20), (None, "3", 7)]),
    ],
    ids=["shopify", "stripe", "woo-analytics", "woo-plugin", "woo-table"],
)
def test_shop_exports_need_no_option(saved, said, export, platform, expected):
    loaded = read_orders(saved(export))
    assert [order for order in orders("data.csv") if order[2]] == expected
    assert (loaded.rejects, loaded.duplicates, loaded.frame["timestamp"][0].hour) == ([], 0, 15)
    assert f"a {platform} export" in said()
    assert orders(["data.csv", "data.csv"]) == orders("data.csv")


def test_stripes_times_are_utc_and_its_refunds_have_their_own(saved):
    frame = read_orders(saved(STRIPE), ReadOptions(timezone="Asia/Tokyo")).frame
    assert (frame["timestamp"][-1].day, frame["timestamp"][-1].hour, frame["currency"][0]) == (9, 15, "EUR")


def test_a_later_export_cancels_an_order(saved):
    earlier = SHOPIFY.replace("refunded,,USD,9.00", "paid,,USD,9.00").replace("2024-01-05 10:00:00 -0500,9.00", ",0")
    assert (ANN, "#4", 9) in orders(saved(earlier, "earlier.csv"))
    versions = read_orders([saved(SHOPIFY), "earlier.csv"]).frame.filter(order_id="#4").sort("updated_at")
    assert versions["amount"].to_list() == [9, 0, 0]


def test_statuses_can_be_left_out(saved):
    path = saved("date,customer,amount,status\n2024-01-01,a,1,failed\n2024-01-01,a,2,shipped\n")
    assert [len(orders(path, columns=columns)) for columns in ({}, {"status": ""})] == [1, 2]


def test_rows_with_no_id_both_count_when_their_amounts_differ_only_by_rounding(saved):
    loaded = read_orders(saved("date,customer_id,quantity,unit_price\n2024-03-01,a,3,0.1\n2024-03-01,a,1,0.3\n"))
    assert loaded.frame["amount"].to_list() == [0.3, 0.3]
    assert loaded.frame["order_id"].n_unique() == 2
