"""The measured link against a known rate, and the predicted bucket size against a real run.

python benchmarks/link.py [--updates N]
"""

import argparse

from workloads import Workload, document, own_clock_ms, print_header, print_row

# Its backward pass is about as long as its all-reduces on the faster link.
WORDS = "planted.py --width 512 --depth 8 --batch 512 --samples 32768"
RATES_MBIT = (400, 2000)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=24)
    parser.add_argument("--rates", type=int, nargs="+", default=RATES_MBIT, help="in Mbit/s")
    args = parser.parse_args()
    print_header(
        *("Link", "True GB/s", "Measured", "The job's own"),
        *("`bucket_cap_mb`", "Predicted gain", "Real gain"),
    )
    for rate in args.rates:
        workload = Workload(WORDS, f"{rate}mbit", updates=args.updates)
        link = document(workload, "profile", "--steps", args.updates // 2)["link"]
        buckets = ["the script's own", "", ""]
        if cap := link["bucket_cap_mb"]:
            gain_ms = own_clock_ms(workload, {}) - own_clock_ms(workload, {"bucket_cap_mb": cap})
            buckets = [cap, f"{link['bucket_gain_ms']:.0f} ms", f"{gain_ms:.0f} ms"]
        # Both directions share the one rate-limited loopback.
        speeds = (rate / 8e3 / 2, link["peak_bus_gb_per_s"], link["achieved_bus_gb_per_s"])
        print_row(f"{rate} Mbit/s", *(f"{speed:.3g}" for speed in speeds), *buckets)


if __name__ == "__main__":
    main()
