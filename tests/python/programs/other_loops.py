"""A diffusers loop or a Lightning fit, in RAM and then from disk. Fails if they differ."""

import copy
import sys

import diffusers
import lightning
import torch

import overspill


def loss_of(unet, images):
    noise, times = torch.randn_like(images), torch.randint(1000, (len(images),))
    noisy = diffusers.DDPMScheduler().add_noise(images, noise, times)
    return torch.nn.functional.mse_loss(unet(noisy, times).sample, noise)


def by_hand(unet, optimizer, batches):
    for images in batches:
        loss_of(unet, images).backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def by_lightning(unet, optimizer, batches):
    class Task(lightning.LightningModule):
        def training_step(self, images):
            return loss_of(self.unet, images)

        def configure_optimizers(self):
            return optimizer

    task = Task()
    task.unet = unet
    quiet = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
    settings = {"max_epochs": 1, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    lightning.Trainer(**quiet, **settings).fit(task, torch.utils.data.DataLoader(batches, None))


torch.manual_seed(0)
blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "block_out_channels": (32, 64)}
plain = diffusers.UNet2DModel(8, **blocks, up_block_types=("AttnUpBlock2D", "UpBlock2D"))
first = copy.deepcopy(plain)
config = {"overspill": {"memory": "12MiB", "paths": [sys.argv[2]]}}
paged = overspill.spill(copy.deepcopy(plain), config)
for unet, kind in ((plain, torch.optim.AdamW), (paged, overspill.AdamW)):
    torch.manual_seed(1)
    train = by_lightning if sys.argv[1] == "lightning" else by_hand
    train(unet, kind(unet.parameters(), eps=1e-5), list(torch.randn(6, 2, 3, 8, 8)))
assert overspill.stats(paged)["bytes_written"] > 0
assert not plain.conv_in.weight.equal(first.conv_in.weight)
found = {name: each.clone() for name, each in paged.state_dict().items()}
torch.testing.assert_close(found, dict(plain.state_dict()), rtol=0, atol=2e-5)
