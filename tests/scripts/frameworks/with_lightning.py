"""Lightning, which starts its second rank itself: 4 samples a pass and 2 passes an update each."""

import time

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader


class Samples(torch.utils.data.Dataset):
    def __init__(self, length):
        self.inputs = torch.randn(length, 16)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        time.sleep(0.005)
        return self.inputs[index], self.inputs[index].tanh()


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.layers(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        error = nn.functional.mse_loss(self.layers(batch[0]), batch[1])
        self.log("error", error, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=100,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        val_check_interval=10,
        callbacks=[ModelCheckpoint("out", every_n_train_steps=4, save_last=True)],
    )
    training = DataLoader(Samples(1024), batch_size=4, shuffle=True)
    trainer.fit(Regressor(), training, DataLoader(Samples(8), batch_size=4))
