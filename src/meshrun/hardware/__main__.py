"""`python -m meshrun.hardware` prints this machine's best kind of device, for `make setup`."""

from meshrun.hardware.devices import find_devices

if __name__ == "__main__":
    print(find_devices()[0].kind)
